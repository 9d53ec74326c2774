"""What `rl-bridge trace` says, as data and in words."""

import math
from collections.abc import Iterator

import msgspec

from resilience._membership import MemberDump, team_name
from transport._runtime.recorder import OPEN, TIMEOUT

from ..._job import plain
from . import clocks
from .actor import Actor, ending
from .causes import Case, judge
from .evidence import Evidence
from .story import Story
from .timeouts import PATIENCE

_SHOWN = 12  # lines under each heading
_CALLS = {"ask": "sync() or fetch()", "wait": "wait()", "wait_for": "wait_for()", "linger": "its exit"}


class Entry(msgspec.Struct, frozen=True):
    group: str | None
    rank: int | None
    reason: str


class Verdict(msgspec.Struct, frozen=True):
    summary: str
    culprits: list[Entry]
    waiting: list[Entry]
    consequences: list[Entry]
    recovered: list[Entry]
    notes: list[str]


def cases(evidence: Evidence) -> tuple[list[Case], list[str]]:
    """The latest job and any that ran beside it, with notes on the others."""
    members = [dump for dump in evidence.dumps if dump.header.owner.team is not None]
    asked = evidence.listed is not None
    jobs = [members] if asked else clocks.jobs(members)
    live = [job for job in jobs if any(dump.header.owner.id in evidence.running for dump in job)]
    notes = []
    if len(jobs) > 1:
        began = clocks.span(jobs[0])[0]
        current = live or [job for job in jobs if clocks.span(job)[1] >= began]
        if len(current) < len(jobs):
            notes.append(f"the dumps of {len(jobs) - len(current)} earlier jobs were left out")
        if len(current) > 1:
            notes.append(f"{len(current)} jobs ran at the same time, and each was judged on its own")
        jobs = current
    found = []
    for job in jobs:
        dumps = clocks.aligned(job, simultaneous=asked)
        found.append(judge(Story(dumps, evidence.listed or [], running=asked or bool(live))))
    return found, notes


def verdict(evidence: Evidence, found: list[Case], notes: list[str]) -> Verdict:
    culprits = [_entry(c.story, f.actor, f.reason) for c in found for f in c.first]
    followed = [_entry(c.story, f.actor, f.reason) for c in found for f in c.followed]
    healed = [_entry(c.story, f.actor, f.reason) for c in found for f in c.healed]
    waiting = [entry for case in found for entry in _waiting(case)]
    notes = [*(n for case in found for n in _notes(case, evidence)), *notes, *evidence.problems]
    notes += [note for dump in evidence.dumps if dump.header.owner.team is None for note in _channel(dump)]
    members = sum(len(case.story.actors) for case in found)
    head = found[0].story.head(math.inf) if found else None
    newest = f"the newest complete version is {head.version}" if head else "no version is complete"
    count = {0: "No culprit", 1: "One culprit"}.get(len(culprits), f"{len(culprits)} culprits")
    return Verdict(f"{count} among {members} members; {newest}.", culprits, waiting, followed, healed, notes)


def _entry(story: Story, actor: Actor, reason: str) -> Entry:
    return Entry(team_name(actor.team), story.seat(actor) if actor.rank is None else actor.rank, reason)


def _waiting(case: Case) -> Iterator[Entry]:
    story, first = case.story, case.first
    for actor in story.actors.values() if first else ():
        call = actor.waits(math.inf) or actor.waits(story.end)
        if not call or call.kind == "apply" or any(actor is f.actor for f in first):
            continue
        if ending(call) < min(f.time for f in first):
            continue
        if not any(not f.actor.generates or not actor.generates or f.actor.team == actor.team for f in first):
            continue  # one group never waits for another
        seconds, where = min(ending(call), actor.last_sign) - call.start, _CALLS.get(call.kind, "publish()")
        verb = {OPEN: "has waited", TIMEOUT: "timed out after"}.get(call.state, "gave up after")
        version = "" if call.version is None else f" for version {call.version}"
        yield _entry(story, actor, f"{actor.label} {verb} {seconds:.1f} s in {where}{version}")


def _notes(case: Case, evidence: Evidence) -> Iterator[str]:
    story = case.story
    if (outage := story.outage) and story.end - outage.start > PATIENCE:
        yield f"the members have been without their store for {story.end - outage.start:.1f} s: {outage.detail}"
    if stopped := case.stopped:
        yield f"the job was stopped from outside, beginning with {stopped[0].actor.label}"
    if evidence.listed is None and (absent := [a.label for a in story.actors.values() if a.dump is None]):
        yield f"there is no dump of {', '.join(absent[:_SHOWN])}{' and others' if absent[_SHOWN:] else ''}"


def _channel(dump: MemberDump) -> Iterator[str]:
    """A channel has no ranks to blame, but can say what it ran into."""
    header = dump.header
    last = max((event for event in dump.events if event.kind != "close"), key=ending, default=None)
    end = f"the {header.owner.label} in process {header.pid} on {header.host}"
    if last and last.state == OPEN and header.now - last.start > PATIENCE:
        yield f"{end} has waited {header.now - last.start:.1f} s in {last.kind} for {last.peer}"
    elif last and last.error in ("PeerLost", "ProtocolError", "TransportError", "TimeoutError"):
        yield f"{end}: {last.detail}"


def lines(verdict: Verdict) -> Iterator[str]:
    yield verdict.summary
    sections = {
        "First cause": [entry.reason for entry in verdict.culprits],
        "Held up by that": [entry.reason for entry in verdict.waiting],
        "What followed" if verdict.culprits else "Also": [entry.reason for entry in verdict.consequences],
        "Earlier, and replaced since": [entry.reason for entry in verdict.recovered],
        "Notes": verdict.notes,
    }
    for heading, texts in sections.items():
        if texts:
            yield f"\n{heading}:"
            yield from (f"  {plain(text)}" for text in texts[:_SHOWN])
            if texts[_SHOWN:]:
                yield f"  and {len(texts) - _SHOWN} more, which --json lists"
