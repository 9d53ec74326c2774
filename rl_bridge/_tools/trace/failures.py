"""Calls that have failed and were not made good: layouts that do not fit, and errors in a fetch, apply or publish."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from resilience._membership import TRAINER, MemberEvent
from transport._runtime.recorder import DONE, FAILED

from .story import Actor, Finding, Story, stamp_of

# These say that the sources or the group were missing, which is someone else's fault.
_SECOND_HAND = {"Refused", "PeerLost", "Dropped", "GroupChanged", "Closed"}
_MISFITS = {"layout": "layout mismatch", "dispute": "layout mismatch", "shape": "shape mismatch"}


def failures(story: Story) -> Iterator[Finding]:
    misfits: dict[Actor, MemberEvent] = {}
    for actor in story.actors.values():
        for kind in "publish", "apply", "fetch":
            if (event := _standing_failure(actor, kind)) is None:
                continue
            if kind == "fetch" and event.error == "LayoutError":
                misfits[actor] = event
            else:
                reason = (
                    f"{actor.label} failed to {kind} version {event.version}: {event.error}: {event.detail}"
                )
                yield Finding(actor, event.start, reason, "failure")
        if (ended := actor.last("ended")) and ended.error not in _SECOND_HAND:
            yield Finding(
                actor, ended.start, f"{actor.label} broke: {ended.error}: {ended.detail}", "failure"
            )
    for actor, event in _hearsay(story):
        if event.cause in _MISFITS:
            misfits.setdefault(actor, event)
        else:
            reason = f"{actor.label} failed to apply version {event.version}: {event.detail}"
            yield Finding(actor, event.start, reason, "failure")
    for actor, event in misfits.items():
        trainers = _trainers_at_fault(story, actor, event, misfits)
        for trainer in trainers:
            reason = f"{trainer.label} published version {event.version} in a layout that does not fit"
            yield Finding(trainer, event.start, f"{reason} ({_sort(event)}): {event.detail}", "misfit")
        if not trainers:
            reason = f"{actor.label} has weights that do not fit version {event.version}"
            yield Finding(actor, event.start, f"{reason} ({_sort(event)}): {event.detail}", "misfit")


def _sort(event: MemberEvent) -> str:
    return _MISFITS.get(event.cause or "", "layout mismatch")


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
        ranks = [a for a in story.teams.get(team, []) if a.joined <= setback.start]
        if setback.cause not in (*_MISFITS, "apply") or setback.rank is None:
            continue
        named = [a for a in ranks if story.seat(a) == setback.rank]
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
    trainers = [a for a in story.teams.get(TRAINER, []) if a.joined <= event.start]
    trainers = list({a.rank: a for a in trainers}.values())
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
