"""A member's flight recorder: the transport's, with events that also say which team and version they concern."""

from transport import PeerLost
from transport._runtime.recorder import BaseRecorder, Count, Dump, Event, Owner, Time, format

from .._errors import LayoutError
from .departures import Reason


class MemberEvent(Event, omit_defaults=True, gc=False):
    """A flight-recorder event that knows its team, run and version."""

    team: str | None = None
    rank: Count | None = None
    world_size: Count | None = None
    run: Count | None = None
    version: Count | None = None
    epoch: Count | None = None
    cause: str | None = None  # a departure's `Cause`; a `LayoutError.kind`, a `Setback.kind` or "silent"
    left_on: str | None = None  # as in `Reason`

    @property
    def reason(self) -> Reason:
        """Of a departure."""
        return Reason(self.cause, self.detail, self.left_on)

    @property
    def subject(self) -> object:
        return self.peer, self.version

    def fail(self, error: BaseException) -> None:
        if isinstance(error, LayoutError):
            self.cause, self.tensor, self.names = error.kind, error.tensor, error.members
        elif isinstance(error, PeerLost):
            self.cause = "silent" if error.silent else "lost"


class MemberOwner(Owner, frozen=True, omit_defaults=True):
    """The member whose dump it is. With no team, it is one end of a channel."""

    team: str | None = None
    rank: Count | None = None
    world_size: Count = 1
    elastic: bool = False
    lease: Time = 0.0
    causes: bool = False  # its events have a `cause`, which those of release 0.1 lack


class MemberRecorder(BaseRecorder[MemberEvent]):
    """The flight recorder of a job's member."""

    event = MemberEvent


MemberDump = Dump[MemberOwner, MemberEvent]


def read_dump(data: bytes) -> MemberDump:
    """Raises ValueError for anything but a whole dump, or the beginning of one."""
    return format.decode(data, MemberOwner, MemberEvent)
