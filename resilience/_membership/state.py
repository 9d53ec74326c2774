"""How sure a member is of its own place in the job."""

import enum


class MemberState(enum.Enum):
    """A member's standing in its job."""

    NEW = enum.auto()  # the store has never had its record
    APPLYING = enum.auto()  # it has a record, and is finding out whether its rank is free
    ADMITTED = enum.auto()
    STALLED = enum.auto()  # its process stood still for about a lease, and the store has yet to answer
    LAPSED = enum.auto()  # its record is gone, and it has yet to learn whether it was dropped

    @property
    def admitted(self) -> bool:
        return self not in (MemberState.NEW, MemberState.APPLYING)

    @property
    def in_doubt(self) -> bool:
        return self in _IN_DOUBT

    def after(self, news: "News") -> "MemberState":
        return _TRANSITIONS.get((self, news), self)


class News(enum.Enum):
    """What can change a member's standing."""

    REGISTERED = enum.auto()  # a new connection to the store has found its record, or has written it
    RANK_FREE = enum.auto()
    STALL = enum.auto()
    RENEWED = enum.auto()
    RECORD_GONE = enum.auto()
    STORE_AWAY = enum.auto()  # for a whole lease, in which nobody can have been dropped either


_IN_DOUBT = MemberState.STALLED, MemberState.LAPSED
# Any other news changes nothing. A member that was dropped for good has `Session.error` set, in any state.
_TRANSITIONS = {
    (MemberState.NEW, News.REGISTERED): MemberState.APPLYING,
    (MemberState.APPLYING, News.RANK_FREE): MemberState.ADMITTED,
    (MemberState.ADMITTED, News.STALL): MemberState.STALLED,
    (MemberState.ADMITTED, News.RECORD_GONE): MemberState.LAPSED,
    (MemberState.STALLED, News.RENEWED): MemberState.ADMITTED,
    **{(state, News.RECORD_GONE): MemberState.LAPSED for state in _IN_DOUBT},
    **{(state, News.REGISTERED): MemberState.ADMITTED for state in _IN_DOUBT},
    **{(state, News.STORE_AWAY): MemberState.ADMITTED for state in _IN_DOUBT},
}
