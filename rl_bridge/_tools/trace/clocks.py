"""Which dumps belong to one job, and how their clocks relate. Both follow from what their owners heard alike."""

import statistics
from collections import defaultdict
from collections.abc import Hashable

from msgspec.structs import replace

from resilience._membership import MemberDump
from transport._runtime.recorder import DONE

_AGREEMENT = 0.1  # seconds within which two members usually hear the same news


def jobs(dumps: list[MemberDump]) -> list[list[MemberDump]]:
    """Members of one job have heard of each other, or of the same run. The job that ended last comes first."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    for dump in dumps:
        links = {e.peer for e in dump.events if e.kind == "member"}
        for link in links - {None}:
            parents[root(link)] = root(dump.header.owner.id)
    found = defaultdict(list)
    for dump in dumps:
        found[root(dump.header.owner.id)].append(dump)
    return sorted(found.values(), key=lambda job: span(job)[1], reverse=True)


def span(job: list[MemberDump]) -> tuple[float, float]:
    """A job's first and last moment, by the wall clock of the middle one of its members."""
    shifts = _shifts(job)
    to_wall = statistics.median(d.header.wall - d.header.now - s for d, s in zip(job, shifts, strict=True))
    times = [d.header.now + s for d, s in zip(job, shifts, strict=True)]
    times += [d.events[0].start + s for d, s in zip(job, shifts, strict=True) if d.events]
    return min(times) + to_wall, max(times) + to_wall


def aligned(job: list[MemberDump], *, simultaneous: bool = False) -> list[MemberDump]:
    """The same dumps on one clock. `simultaneous` says that they were all made just now."""
    shifted = []
    for dump, shift in zip(job, _shifts(job, simultaneous=simultaneous), strict=True):
        events = [
            replace(e, start=e.start + shift, end=None if e.end is None else e.end + shift)
            for e in dump.events
        ]
        shifted.append(MemberDump(replace(dump.header, now=dump.header.now + shift), events, dump.whole))
    return shifted


def _marks(dump: MemberDump) -> dict[Hashable, float]:
    """News from the store, which reaches every member at about the same moment."""
    marks: dict[Hashable, float] = {}
    for event in dump.events:
        if event.kind == "complete" and event.state == DONE:
            marks.setdefault((event.run, event.version), event.start)
        elif event.kind == "member" and event.state != "found":
            marks.setdefault((event.peer, event.state, event.rank, event.world_size), event.start)
    return marks


def _shifts(job: list[MemberDump], *, simultaneous: bool = False) -> list[float]:
    marks = [_marks(dump) for dump in job]
    waiting = sorted(range(len(job)), key=lambda index: -len(marks[index]))
    shifts: dict[int, float] = {}
    known: dict[Hashable, float] = {}
    hosts: dict[str, float] = {}
    while waiting:
        index = next((i for i in waiting if not known.keys().isdisjoint(marks[i])), waiting[0])
        waiting.remove(index)
        header = job[index].header
        gaps = [known[mark] - at for mark, at in marks[index].items() if mark in known]
        same_host = hosts.get(header.host)
        if same_host is not None and any(abs(gap - same_host) < 2 for gap in gaps):
            shift = same_host  # one clock, which is exact however late the news was read
        elif gaps:
            shift = _commonest(gaps)
        elif shifts:
            other, its_shift = next((job[i].header, s) for i, s in shifts.items())
            shift = other.now + its_shift - header.now + (0 if simultaneous else header.wall - other.wall)
        else:
            shift = 0.0
        shifts[index] = shift
        hosts.setdefault(header.host, shift)
        for mark, at in marks[index].items():
            known.setdefault(mark, at + shift)
    return [shifts[index] for index in range(len(job))]


def _commonest(gaps: list[float]) -> float:
    """Not the median: a member that was frozen has heard most things late, and each by another amount."""
    sample = gaps[:: len(gaps) // 64 + 1]
    clusters = [[g for g in sample if abs(g - gap) < _AGREEMENT] for gap in sample]
    largest = max(clusters, key=len)
    return statistics.median(largest)
