"""Records and dumps of release 0.1, which kept causes only as words. No other code reads a reason's text.

That release's texts are fixed for good, so the fields can be read from them.
"""

import re

from transport._runtime.recorder import FAILED

from .departures import Cause, Reason
from .events import MemberDump

_PHRASES = {
    "left the job": Cause.LEFT,
    "left on an error": Cause.ERROR,
    "has died": Cause.DIED,
    "was silent for its whole lease": Cause.SILENT,
    "was cut off from its first rank": Cause.CUT_OFF,
    "was excluded": Cause.EXCLUDED,
    "applied nothing within": Cause.OVERDUE,
    "stayed slower than": Cause.SLOW,
    "kept the other training ranks waiting": Cause.STUCK,
}
_FAILURES = {
    "the trainer ranks": "dispute",
    "destination has shape": "shape",
    "is published (with|as)|is narrowed|no trainer rank publishes|the destination": "layout",
    "failed to apply it": "apply",
    "silent": "silent",
}
_CLASS = re.compile(
    r"left on an error: (?:\w*ExceptionGroup\(.*?\[)*(SystemExit\((?:0|None)?\)|\w+)", re.DOTALL
)
_OF_RANK = re.compile(r"(?:version \d+: )?rank (\d{1,9})(?::| failed to apply it:)")
_QUOTED = re.compile(rf"""left on an error: \w+\(["']?{_OF_RANK.pattern}""")


def reason_from_text(text: str) -> Reason:
    cause = next((cause for phrase, cause in _PHRASES.items() if text.startswith(phrase)), None)
    error = _CLASS.match(text)
    return Reason(cause, text, error[1] if error and error[1].isidentifier() else None)


def fill_in_causes(dump: MemberDump) -> None:
    """Give a member's events the fields that today's have. It leaves any other dump as it is."""
    if dump.header.owner.causes or dump.header.owner.team is None:
        return
    for event in dump.events:
        if event.error or (event.kind, event.state) == ("progress", FAILED):
            kinds = (kind for words, kind in _FAILURES.items() if re.search(words, event.detail))
            event.cause = next(kinds, None)
            if event.kind == "progress":
                event.rank = int(said[1]) if (said := _OF_RANK.match(event.detail)) else 0
        elif event.kind in ("member", "close"):
            event.cause, _, event.left_on = reason_from_text(event.detail)
            rank = event.rank if event.kind == "member" else dump.header.owner.rank
            if (said := _QUOTED.match(event.detail)) and int(said[1]) != rank:
                event.cause, event.left_on = Cause.OTHERS_ERROR, None
                event.detail = event.detail.replace("an error", "another rank's error", 1)
