"""A timeline in the Trace Event format, which ui.perfetto.dev and chrome://tracing open."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from resilience._membership import MemberDump, MemberEvent

from .evidence import Evidence
from .verdict import Case

_Record = dict[str, Any]


def timeline(evidence: Evidence, cases: list[Case]) -> bytes:
    """One process for each member and each channel end. Each job keeps its place by the wall clock."""
    tracks: list[tuple[str, MemberDump | None, list[tuple[float, str]], float]] = []
    for case in cases:
        dumps = [actor.dump for actor in case.story.actors.values() if actor.dump]
        shift = dumps[0].header.wall - dumps[0].header.now if dumps else 0.0
        blamed = [finding.actor for finding in case.causes.first]
        for actor in dict.fromkeys([*case.story.actors.values(), *blamed]):
            marks = [(f.time, f.reason) for f in case.causes.first if f.actor is actor]
            tracks.append((actor.label, actor.dump, marks, shift))
    for dump in evidence.dumps:
        if dump.header.owner.team is None:
            tracks.append((dump.header.owner.label, dump, [], dump.header.wall - dump.header.now))
    starts = [e.start + shift for _, dump, _, shift in tracks if dump for e in dump.events]
    zero = min(starts + [at + shift for _, _, marks, shift in tracks for at, _ in marks], default=0.0)
    records: list[_Record] = []
    for pid, (label, found, marks, shift) in enumerate(tracks, 1):
        records.append(
            {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "ts": 0, "args": {"name": label}}
        )
        for at, reason in marks:
            mark = {"ph": "i", "s": "g", "name": "culprit", "args": {"reason": reason}}
            records.append(mark | {"pid": pid, "tid": 0, "ts": _micros(at + shift - zero)})
        records += _slices(found, pid, shift - zero) if found else ()
    return msgspec.json.encode({"displayTimeUnit": "ms", "traceEvents": records})


def _micros(seconds: float) -> int:
    return round(seconds * 1e6)


def _slices(dump: MemberDump, pid: int, shift: float) -> Iterator[_Record]:
    """Slices on one thread may not cross, so each kind gets as many threads as it had operations at once."""
    lanes: dict[tuple[str, int], tuple[int, float]] = {}
    for event in sorted(dump.events, key=lambda event: event.start):
        end = dump.header.now if event.end is None else event.end
        lane = 0
        while lanes.get((event.kind, lane), (0, -math.inf))[1] > event.start:
            lane += 1
        tid = lanes.get((event.kind, lane), (len(lanes) + 1, 0.0))[0]
        if (event.kind, lane) not in lanes:
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": pid,
                "tid": tid,
                "ts": 0,
                "args": {"name": event.kind},
            }
        lanes[event.kind, lane] = tid, end
        start = _micros(event.start + shift)
        shape = (
            {"ph": "i", "s": "t"} if end <= event.start else {"ph": "X", "dur": _micros(end + shift) - start}
        )
        args = {k: v for k, v in msgspec.to_builtins(event).items() if k not in ("kind", "start", "end")}
        yield shape | {
            "name": _name(event),
            "cat": event.kind,
            "pid": pid,
            "tid": tid,
            "ts": start,
            "args": args,
        }


def _name(event: MemberEvent) -> str:
    version = "" if event.version is None else f" {event.version}"
    return f"{event.kind}{version}" + ("" if event.state == "done" else f" ({event.state})")
