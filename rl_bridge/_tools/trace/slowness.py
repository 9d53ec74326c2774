"""Links that are slow, and which of their two ends they have in common."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from resilience._membership import TRAINER, MemberEvent
from transport._runtime.recorder import DONE

from .actor import Actor, Finding, ending
from .story import Story

_FACTOR = 5  # by which a slow link is behind the others
_FLOOR = 25e6  # bytes a second, below which it is slow with nothing to compare it to
_NOTICEABLE, _COSTLY = 0.2, 0.8  # seconds: of one read, and of the slow ones in a row


@dataclass(frozen=True)
class _Read:
    reader: Actor
    source: Actor
    event: MemberEvent
    seconds: float
    size: int  # of all that the reader was getting meanwhile, since those reads share its link


def slowness(story: Story) -> Iterator[Finding]:
    links: dict[tuple[Actor, Actor], list[_Read]] = defaultdict(list)
    for actor in story.actors.values():
        for read in _reads(story, actor):
            links[read.reader, read.source].append(read)
    done = ([r.event.bytes / r.seconds for r in reads if r.event.state == DONE] for reads in links.values())
    # Bytes on the wire for the yardstick, and bytes of weights for the suspect: deltas then accuse nobody.
    usual = statistics.median_high([max(rates) for rates in done if rates] or [0.0])
    limit = max(_FLOOR, usual / _FACTOR)
    slow: dict[tuple[Actor, Actor], list[_Read]] = {}
    fast: set[Actor] = set()
    for (reader, source), reads in links.items():
        if (last := reader.last("read", "map")) and last.version != reads[-1].event.version:
            continue  # it has not needed this link since
        streak = _streak(reads, limit)
        if sum(read.seconds for read in streak) >= _COSTLY:
            slow[reader, source] = streak
        elif not streak:
            fast |= {reader, source}
    mapped = {event.peer for actor in story.actors.values() for event in actor.events("map")}
    readers = {reader for reader, _ in slow}
    for (reader, source), streak in slow.items():
        if source.team != TRAINER and source in readers:
            continue  # a relay passes on no faster than it gets
        groups = {a.team for a, b in slow if b is source}
        sending = source not in fast and (reader in fast or (len(groups) > 1 and source.id not in mapped))
        blamed = source if sending else reader
        yield Finding(blamed, streak[0].event.start, _reason(streak[-1], usual, sending=sending), "slow")


def _reads(story: Story, reader: Actor) -> Iterator[_Read]:
    events, by_version = reader.events("read"), defaultdict(list)
    for event in events:
        by_version[event.version].append(event)
    for event in events:
        source, end = story.actors.get(event.peer or ""), min(ending(event), reader.last_sign)
        if source is None or end <= event.start:
            continue
        if event.state != DONE:
            lost = any(a.loss in ("died", "frozen") and a.gone < end + a.lease for a in (source, reader))
            if source.stopped_by(end) or lost or source.team != TRAINER or event.cause == "silent":
                continue
        size = sum(e.size for e in by_version[event.version] if e.start < end and ending(e) > event.start)
        yield _Read(reader, source, event, end - event.start, size)


def _streak(reads: list[_Read], limit: float) -> list[_Read]:
    """The slow reads since the last that was not. One that has only begun, or was given up, says nothing yet."""
    streak: list[_Read] = []
    for read in reads:
        if read.seconds >= _NOTICEABLE and read.size / read.seconds < limit:
            streak.append(read)
        elif read.event.state == DONE:
            streak = []
    return streak


def _reason(read: _Read, usual: float, *, sending: bool) -> str:
    event = read.event
    if sending:
        link = f"{read.source.label} has a slow link to {read.reader.label}"
    else:
        link = f"{read.reader.label} has a slow link from {read.source.label}"
    rate = event.bytes / read.seconds
    text = f"{link} ({event.backend}): {event.bytes / 1e6:.3g} MB of version {event.version} in {read.seconds:.1f} s"
    text += f", or {rate / 1e6:.3g} MB/s"
    if usual > _FACTOR * rate and usual > _FLOOR:
        text += f" where {usual / 1e6:.0f} MB/s is usual in this job"
    return text if event.state == DONE else f"{text}, and it had got to tensor {event.tensor!r}"
