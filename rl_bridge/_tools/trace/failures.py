"""Faults that are on record: members that are gone, calls that have failed, and layouts that do not fit."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from resilience._membership import TRAINER, Cause, MemberEvent
from transport._runtime.recorder import DONE, FAILED, OPEN

from .actor import Actor, Finding, stamp_of
from .story import Story

# These say that the sources or the group were missing, which is someone else's fault.
_SECOND_HAND = {"Refused", "PeerLost", "Dropped", "GroupChanged", "Closed"}
_MISFITS = {"layout": "layout mismatch", "dispute": "layout mismatch", "shape": "shape mismatch"}


def losses(story: Story) -> list[Finding]:
    return [Finding(a, a.struck, _how_lost(a), a.loss) for a in story.actors.values() if a.loss]


def _how_lost(actor: Actor) -> str:
    match actor.loss:
        case "died":
            return f"{actor.label} died {_doing(actor)}: its process was killed, or crashed"
        case "duplicate":
            return f"a second process started as {actor.label}, and {actor.why.text}"
        case "frozen":
            sign = "was silent for its whole lease" if actor.cause == Cause.SILENT else "does not answer"
            return f"{actor.label} froze {_doing(actor)}: it {sign}, so it is frozen or cut off, or its host is down"
        case "slow":
            return f"{actor.label} is slow: it {actor.why.text}"
    return f"{actor.label} {actor.why.text}"


def _doing(actor: Actor) -> str:
    doing = {"read": "fetching", "fetch": "fetching", "apply": "applying", "publish": "publishing"}
    busy = [e for e in actor.events(*doing) if e.state == OPEN and e.version is not None]
    level = max((stamp for at, stamp in actor.reached if at <= actor.gone), default=None)
    if busy and (level is None or level.version != busy[-1].version):
        tensor = next((f" (at tensor {e.tensor!r})" for e in busy if e.tensor), "")
        return f"while {doing[busy[-1].kind]} version {busy[-1].version}{tensor}"
    if actor.team != TRAINER and not actor.generates:
        return "while training"
    verb = "applying" if actor.generates else "publishing"
    return f"after {verb} version {level.version}" if level else f"before {verb} any version"


def failures(story: Story) -> Iterator[Finding]:
    """Those that were not made good."""

    def failure(actor: Actor, event: MemberEvent, what: str) -> Finding:
        return Finding(actor, event.start, f"{actor.label} {what}: {event.detail}", "failure")

    misfits: dict[Actor, MemberEvent] = {}
    for actor in story.actors.values():
        for kind in "publish", "apply", "fetch":
            if (event := _standing_failure(actor, kind)) is None:
                continue
            if kind == "fetch" and event.error == "LayoutError":
                misfits[actor] = event
            else:
                yield failure(actor, event, f"failed to {kind} version {event.version}: {event.error}")
        if (ended := actor.last("ended")) and ended.error not in _SECOND_HAND:
            yield failure(actor, ended, f"broke: {ended.error}")
    for actor, event in _hearsay(story):
        if event.cause in _MISFITS:
            misfits.setdefault(actor, event)
        else:
            yield failure(actor, event, f"failed to apply version {event.version}")
    for actor, event in misfits.items():
        why = f"({_MISFITS.get(event.cause or '', 'layout mismatch')}): {event.detail}"
        trainers = _trainers_at_fault(story, actor, event, misfits)
        for trainer in trainers:
            reason = f"{trainer.label} published version {event.version} in a layout that does not fit {why}"
            yield Finding(trainer, event.start, reason, "misfit")
        if not trainers:
            reason = f"{actor.label} has weights that do not fit version {event.version} {why}"
            yield Finding(actor, event.start, reason, "misfit")


def _standing_failure(actor: Actor, kind: str) -> MemberEvent | None:
    """The first failure of its own since its last success."""
    found = None
    for event in actor.events(kind):
        if event.state == DONE:
            found = None
        elif found is None and event.error not in _SECOND_HAND:
            # A first try that met a misfit is cancelled, and a quicker rank's error may end the second.
            found = event if event.state == FAILED or event.error == "LayoutError" else None
    level = actor.level
    return None if found and level and kind != "publish" and level > stamp_of(found) else found


def _hearsay(story: Story) -> Iterator[tuple[Actor, MemberEvent]]:
    """What groups have told the trainer about ranks whose own dumps say nothing of it."""
    for team, setback in {event.team or TRAINER: event for event in story.setbacks}.items():
        if setback.cause not in (*_MISFITS, "apply") or setback.rank is None:
            continue
        named = [a for a in story.teams[team] if a.joined <= setback.start and story.seat(a) == setback.rank]
        if not named or (actor := named[-1]).speaks_for(setback.start + 60):
            continue
        if actor.level is None or actor.level < stamp_of(setback):
            # It may have been heard only after the ranks had left on it.
            start = max(actor.joined, min(setback.start, story.completed.get(stamp_of(setback), math.inf)))
            yield actor, replace(setback, kind="fetch", start=start)


def _trainers_at_fault(
    story: Story, actor: Actor, event: MemberEvent, misfits: dict[Actor, MemberEvent]
) -> list[Actor]:
    """Two sides differ. The generator is taken to be wrong, unless something speaks for it."""
    if odd := [story.actors[i] for i in event.names if i in story.actors]:
        return odd
    trainers = list({a.rank: a for a in story.trainers if a.joined <= event.start}.values())
    if event.cause == "dispute":
        return trainers if len(trainers) == 1 else [Actor("", TRAINER, None, 0, event.start)]
    stamp = stamp_of(event)
    others = [a for a in story.actors.values() if a.generates and a.team != actor.team]
    if any(a.level and a.level >= stamp for a in others):
        return []
    applied = [e for e in actor.events("apply") if e.state == DONE]
    fitted_before = applied[-1].epoch == event.epoch if applied else actor.level is not None
    refusing = {a.team for a, e in misfits.items() if e.detail == event.detail}
    unanimous = len(refusing) > 1 and all(a.team in refusing for a in others if a.gone > event.start)
    return trainers if fitted_before or unanimous else []
