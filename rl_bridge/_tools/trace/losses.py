"""Members that are gone, and whether that was a fault of their own."""

import math

from resilience._membership import TRAINER, Cause
from transport._runtime.recorder import OPEN

from .story import Actor, Finding, Story

_KINDS: dict[str | None, str] = {
    Cause.DIED: "died",
    Cause.SILENT: "frozen",
    Cause.NO_ANSWER: "frozen",
    Cause.DUPLICATE: "duplicate",
    Cause.STUCK: "stuck",
    Cause.SLOW: "slow",
    Cause.CUT_OFF: "cut off",
    Cause.EXCLUDED: "symptom",
    Cause.OVERDUE: "symptom",
    Cause.OTHERS_ERROR: "symptom",
}
_STOPS = {"RunFinished", "KeyboardInterrupt", "GeneratorExit", "CancelledError", "Cancelled"}
# Another's fault, as seen from here.
_SYMPTOMS = {"TimeoutError", "PeerLost", "Dropped", "GroupChanged", "CollectiveError", "ShardLost"}


def kind_of(actor: Actor) -> str | None:
    """None for a member that is still there, or has left in good order."""
    if actor.cause in _KINDS:
        return _KINDS[actor.cause]
    if (error := actor.why.left_on) is None or error in _STOPS:
        return None
    return "symptom" if error in _SYMPTOMS else "error"


def struck(actor: Actor) -> float:
    """When its fault began. Silence is noticed a lease later."""
    if kind_of(actor) != "frozen":
        return actor.gone
    thawed = actor.last_sign > actor.gone
    return max(actor.gone - actor.lease, actor.joined if thawed else actor.last_sign)


def losses(story: Story) -> list[Finding]:
    return [
        Finding(actor, struck(actor), _reason(actor, kind), kind)
        for actor in story.actors.values()
        if (kind := kind_of(actor))
    ]


def first_loss(story: Story, team: str) -> float:
    """From then on the team's ranks are excused."""
    cohort = story.cohort(team)[0]
    faults = [struck(a) for a in cohort if kind_of(a) not in (None, "symptom")]
    return min(
        faults + [a.gone for a in cohort if a.cause in (Cause.OVERDUE, Cause.EXCLUDED)], default=math.inf
    )


def _reason(actor: Actor, kind: str) -> str:
    if kind == "died":
        return f"{actor.label} died {_doing(actor)}: its process was killed, or crashed"
    if kind == "duplicate":
        return f"a second process started as {actor.label}, and {actor.why.text}"
    if kind == "frozen":
        sign = "was silent for its whole lease" if actor.cause == Cause.SILENT else "does not answer"
        return (
            f"{actor.label} froze {_doing(actor)}: it {sign}, so it is frozen or cut off, or its host is down"
        )
    return f"{actor.label} {'is slow: it ' if kind == 'slow' else ''}{actor.why.text}"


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
