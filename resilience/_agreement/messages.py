"""What the ranks of a generator group tell their leader, and what it tells them."""

import enum

import msgspec

from .._membership import Holding, Stamp


class Phase(enum.IntEnum):
    """How far a group has come with one version."""

    IDLE = 0
    FETCH = 1  # every rank stages the version
    READY = 2  # all have it, and nobody is asking
    FENCE = 3  # every rank says how often it has polled, and holds its next poll
    OFFER = 4  # every rank hands it to its caller, who applies or discards it


class Fault(enum.IntEnum):
    """Why a round gives no version. The first three lead to another try; the rest reach the caller."""

    STALE = 0  # a newer version is about to be complete
    GONE = 1  # every holder has answered, and together they do not have all of it
    UNAVAILABLE = 2
    LAYOUT = 3
    BACKEND = 4
    OTHER = 5
    FINISHED = 6

    @property
    def retried(self) -> bool:
        return self <= Fault.UNAVAILABLE


class Failure(msgspec.Struct, frozen=True, array_like=True):
    """Why a rank could not fetch a version."""

    fault: Fault
    reason: str
    kind: str = "fetch"  # or a `LayoutError.kind`


class Outcome(enum.IntEnum):
    """What a rank has done with a version that it was offered."""

    APPLIED = 0
    DISCARDED = 1
    FAILED = 2


# Ranks call at their own pace, so an answer is tied to a call's number. Calls are counted from the last offer
# that the rank took, its "history", which lets a newcomer fall in step. One that times out does not count.


class Stay(msgspec.Struct, frozen=True, array_like=True):
    """Calls of `fetch` and `sync` up to the `index`th are answered by the version that the ranks have."""

    index: int
    stamp: Stamp


class Ask(msgspec.Struct, frozen=True, array_like=True):
    """A call of `fetch` or `sync` is waiting."""

    min_version: int | None
    history: str
    index: int
    content: Stamp | None  # the rank's present version, if that would do

    def answered_by(self, stays: dict[str, Stay]) -> bool:
        stay = stays.get(self.history)
        return stay is not None and self.index <= stay.index and self.content == stay.stamp

    def suits(self, stamp: Stamp) -> bool:
        return self.min_version is None or stamp.version >= self.min_version


def history(view: str, round: int) -> str:
    return f"{view}/{round}"


class Status(msgspec.Struct, frozen=True, omit_defaults=True):
    """A generator rank's whole state, as it tells its leader."""

    ask: Ask | None = None
    polling: bool = False
    holding: Holding | None = None  # what its live weights can serve
    discarded: bool = False  # its weights no longer hold what it applied
    experienced: bool = False  # it has applied a version, in any layout
    # What it brings along when the group grows, since a slower rank may not have heard it.
    stays: dict[str, Stay] = {}
    trouble: str | None = None
    # Its part in the rounds of this view.
    fetched: int = 0  # the last round whose fetch has ended
    failure: Failure | None = None  # and why that fetch failed
    fenced: int = 0
    polls: tuple[str, int] = ("", 0)  # at the fence: its history, and its polls since
    settled: int = 0
    outcome: Outcome = Outcome.DISCARDED
    complaint: str = ""


class Order(msgspec.Struct, frozen=True, omit_defaults=True):
    """The leader's whole state, as it tells the ranks of its group."""

    round: int = 0
    phase: Phase = Phase.IDLE
    stamp: Stamp | None = None
    holdings: tuple[Holding, ...] = ()
    strict: bool = False  # sources should refuse if they have a newer version
    failure: Failure | None = None  # offered in place of a version
    at: dict[str, int] = {}  # the poll that returns the offer, for each history of offers
    stays: dict[str, Stay] = {}  # for each history
    trouble: str | None = None  # why the ranks' weights cannot be trusted to match
    discarded: tuple[str, ...] = ()  # the members whose weights must be filled again
    waiting: str = ""  # for the message of a timeout
