"""A timeline in the Trace Event format, which ui.perfetto.dev and chrome://tracing open."""

from collections.abc import Iterator
from typing import Any

import msgspec

from resilience._membership import MemberDump, MemberEvent

from .causes import Case
from .evidence import Evidence

_Record = dict[str, Any]


def timeline(evidence: Evidence, cases: list[Case]) -> bytes:
    """One process for each member and each channel end. Each job keeps its place by the wall clock."""
    tracks: list[tuple[str, MemberDump | None, list[tuple[float, str]], float]] = []
    for case in cases:
        dumps = [actor.dump for actor in case.story.actors.values() if actor.dump]
        shift = dumps[0].header.wall - dumps[0].header.now if dumps else 0.0
        blamed = [finding.actor for finding in case.first]
        for actor in dict.fromkeys([*case.story.actors.values(), *blamed]):
            marks = [(f.time, f.reason) for f in case.first if f.actor is actor]
            tracks.append((actor.label, actor.dump, marks, shift))
    for dump in evidence.dumps:
        if dump.header.owner.team is None:
            tracks.append((dump.header.owner.label, dump, [], dump.header.wall - dump.header.now))
    starts = [e.start + shift for _, dump, _, shift in tracks if dump for e in dump.events]
    zero = min(starts + [at + shift for _, _, marks, shift in tracks for at, _ in marks], default=0.0)
    records: list[_Record] = []
    for pid, (label, found, marks, shift) in enumerate(tracks, 1):
        records.append(_record("M", "process_name", pid, 0, 0, args={"name": label}))
        for at, reason in marks:
            records.append(_record("i", "culprit", pid, 0, at + shift - zero, s="g", args={"reason": reason}))
        records += _slices(found, pid, shift - zero) if found else ()
    return msgspec.json.encode({"displayTimeUnit": "ms", "traceEvents": records})


def _slices(dump: MemberDump, pid: int, shift: float) -> Iterator[_Record]:
    """Slices on one thread may not cross, so each kind gets as many threads as it had operations at once."""
    threads: dict[int, tuple[str, float]] = {}  # the kind of each, and when its last slice ends
    for event in sorted(dump.events, key=lambda event: event.start):
        start, end = event.start, dump.header.now if event.end is None else event.end
        free = (tid for tid, (kind, busy) in threads.items() if kind == event.kind and busy <= start)
        if (tid := next(free, len(threads) + 1)) not in threads:
            yield _record("M", "thread_name", pid, tid, 0, args={"name": event.kind})
        threads[tid] = event.kind, end
        args = {k: v for k, v in msgspec.to_builtins(event).items() if k not in ("kind", "start", "end")}
        instant = _record("i", _name(event), pid, tid, start + shift, cat=event.kind, args=args)
        yield instant | (
            {"ph": "X", "dur": _micros(end + shift) - instant["ts"]} if end > start else {"s": "t"}
        )


def _record(phase: str, name: str, pid: int, tid: int, at: float, **more: object) -> _Record:
    return {"ph": phase, "name": name, "pid": pid, "tid": tid, "ts": _micros(at), **more}


def _micros(seconds: float) -> int:
    return round(seconds * 1e6)


def _name(event: MemberEvent) -> str:
    version = "" if event.version is None else f" {event.version}"
    return f"{event.kind}{version}" + ("" if event.state == "done" else f" ({event.state})")
