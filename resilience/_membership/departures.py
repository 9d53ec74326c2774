"""Why a member is gone."""

import enum
from typing import NamedTuple


class Cause(enum.StrEnum):
    """The ways in which a member can go. Records and dumps store these values."""

    LEFT = enum.auto()
    ERROR = enum.auto()
    OTHERS_ERROR = enum.auto()  # it left on an error that another rank of its group had met
    DIED = enum.auto()
    SILENT = enum.auto()
    NO_ANSWER = enum.auto()  # as a tool sees it, while its lease still lasts
    CUT_OFF = enum.auto()  # from its team's first rank
    EXCLUDED = enum.auto()
    OVERDUE = enum.auto()  # past `apply_timeout`
    SLOW = enum.auto()  # below `min_rate`
    STUCK = enum.auto()  # it kept the other training ranks waiting
    NO_ROOM = enum.auto()  # its shard of a smaller group would not fit
    DUPLICATE = enum.auto()


class Reason(NamedTuple):
    """Why a member is gone: a cause for code to act on, and words for people to read after its name."""

    cause: str | None  # a `Cause`, as far as this release knows it
    text: str
    left_on: str | None = None  # the class of its own error


LEFT = Reason(Cause.LEFT, "left the job")
DIED = Reason(Cause.DIED, "has died: its connection closed, and its port is gone")
SILENT = Reason(Cause.SILENT, "was silent for its whole lease (frozen, cut off, or its host is down)")


def farewell(error: BaseException | None, *, own: bool = True) -> Reason:
    """The reason of a member that leaves by itself."""
    if error is None:
        return LEFT
    if not own:
        return Reason(Cause.OTHERS_ERROR, f"left on another rank's error: {error!r}"[:500])
    first = first_error(error)
    clean_exit = isinstance(first, SystemExit) and first.code in (0, None)
    left_on = None if clean_exit else type(first).__name__
    return Reason(Cause.ERROR, f"left on an error: {error!r}"[:500], left_on)


def first_error(error: BaseException | None) -> BaseException | None:
    """The error itself, or the first one inside a task group's."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
