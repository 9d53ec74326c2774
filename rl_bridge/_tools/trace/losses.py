"""Members that are gone, and whether that was a fault of their own."""

import math
import re

from resilience._membership import DIED, DUPLICATE, SILENT, TRAINER
from transport._runtime.recorder import OPEN

from .evidence import NO_ANSWER
from .story import Actor, Finding, Story

OVERDUE = "applied nothing within"
_ERROR = re.compile(r"left on an error: (?:\w*ExceptionGroup\(.*?\[)*(\w+)(.*)", re.DOTALL)
_OF_RANK = re.compile(r"""\(["']?(?:version \d+: )?rank (\d+)(?::| failed to apply it:)""")
_STOPS = {"RunFinished", "KeyboardInterrupt", "GeneratorExit", "CancelledError", "Cancelled"}
_SYMPTOMS = {
    "TimeoutError",
    "PeerLost",
    "Dropped",
    "GroupChanged",
    "CollectiveError",
    "ShardLost",
}  # another's fault, as seen from here


def kind_of(actor: Actor) -> str | None:
    """None for a member that is still there, or has left in good order."""
    why = actor.why
    if why == DIED:
        return "died"
    if why in (SILENT, NO_ANSWER):
        return "frozen"
    if why.startswith(DUPLICATE):
        return "duplicate"
    if why.startswith("kept the other training ranks waiting"):
        return "stuck"
    if why.startswith("stayed slower"):
        return "slow"
    if why.startswith("was cut off"):
        return "cut off"
    if why.startswith(("was excluded", OVERDUE)):
        return "symptom"
    if not (error := _ERROR.match(why)) or error[1] in _STOPS:
        return None
    if error[1] == "SystemExit" and error[2] in ("()", "(0)", "(None)"):
        return None
    if (quoted := _OF_RANK.match(error[2])) and quoted[1] != str(actor.rank):
        return "symptom"  # a group's ranks all raise the error of the one that failed
    return "symptom" if error[1] in _SYMPTOMS else "error"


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
    return min(faults + [a.gone for a in cohort if a.why.startswith((OVERDUE, "was excl"))], default=math.inf)


def _reason(actor: Actor, kind: str) -> str:
    if kind == "died":
        return f"{actor.label} died {_doing(actor)}: its process was killed, or crashed"
    if kind == "duplicate":
        return f"a second process started as {actor.label}, and {actor.why}"
    if kind == "frozen":
        sign = "does not answer" if actor.why == NO_ANSWER else "was silent for its whole lease"
        return (
            f"{actor.label} froze {_doing(actor)}: it {sign}, so it is frozen or cut off, or its host is down"
        )
    return f"{actor.label} {'is slow: it ' if kind == 'slow' else ''}{actor.why}"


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
