"""Why a member is gone. A stored reason is one of these phrases, and then details for people to read."""

import enum
import re


class Cause(enum.Enum):
    """The phrases are part of the stored formats: records and dumps of earlier releases hold them."""

    LEFT = "left the job"
    ERROR = "left on an error"  # followed by ": " and the error's repr
    OTHERS_ERROR = "left on another rank's error"
    DIED = "has died"
    SILENT = "was silent for its whole lease"
    NO_ANSWER = "does not answer"  # as a tool sees it, while its lease still lasts
    CUT_OFF = "was cut off from its first rank"
    EXCLUDED = "was excluded"
    OVERDUE = "applied nothing within"
    SLOW = "stayed slower than"
    STUCK = "kept the other training ranks waiting"
    DUPLICATE = "was refused as a duplicate"

    @classmethod
    def of(cls, reason: str) -> "Cause | None":
        return next((cause for cause in cls if reason.startswith(cause.value)), None)

    def __str__(self) -> str:
        return self.value


LEFT = Cause.LEFT.value
DIED = f"{Cause.DIED}: its connection closed, and its port is gone"
SILENT = f"{Cause.SILENT} (frozen, cut off, or its host is down)"
_CLASS = re.compile(
    rf"{Cause.ERROR}: (?:\w*ExceptionGroup\(.*?\[)*(SystemExit\((?:0|None)?\)|\w+)", re.DOTALL
)


def farewell(error: BaseException | None, *, own: bool = True) -> str:
    """The reason of a member that leaves by itself."""
    return LEFT if error is None else f"{Cause.ERROR if own else Cause.OTHERS_ERROR}: {error!r}"[:500]


def error_class(reason: str) -> str | None:
    """The name of the error in a `farewell`. None if there is none, or it is an exit with status 0."""
    found = _CLASS.match(reason)
    return found[1] if found and found[1].isidentifier() else None
