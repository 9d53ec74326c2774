"""All that one generator rank decides: it follows its leader, and leads if it is the first."""

import math
from collections.abc import Mapping

from .._membership import MemberRecord, Progress, Roster, View, formation
from .availability import Catalog, catalog
from .follower import Follower
from .leader import Leader
from .messages import Order, Status


class Rank:
    """A generator rank's part in the agreement: always a follower, and on the first rank also the leader."""

    def __init__(self, me: MemberRecord) -> None:
        self.me = me
        self.view: View | None = None
        self.follower = Follower()
        self._leader: Leader | None = None
        self._growing = (-1, False)
        self._catalog: tuple[object, Catalog] | None = None

    def enter(self, view: View | None) -> None:
        """`view` is None while this rank has no seat in an active group."""
        before, self.view = self.view, view
        grown = before is not None and view is not None and set(before.members) <= set(view.members)
        self.follower.enter(view.id if view else "", grown=grown)
        self._leader = Leader(view, self.me.lease) if view and view.members[0] == self.me.id else None

    @property
    def may_grow(self) -> bool:
        """Ranks that are all alive decode in lockstep, so only their leader adds one, and only between offers."""
        return self._leader is not None and self._leader.between_offers

    @property
    def progress(self) -> Progress | None:
        return self._leader.progress if self._leader else None

    @property
    def wake(self) -> float:
        return self._leader.wake if self._leader else math.inf

    def lead(
        self, now: float, roster: Roster, statuses: Mapping[str, Status], *, writing_view: bool
    ) -> Order | None:
        """The order for the group, on its leader. `writing_view` says that a new view may land any moment."""
        if self._leader is None:
            return None
        if self._growing[0] != roster.structure:
            self._growing = roster.structure, formation.next_view(roster, self.me.team, "", now) is not None
        own = [status.holding for status in statuses.values() if status.holding]
        if self._catalog is None or self._catalog[0] != (roster.revision, own):
            self._catalog = (roster.revision, own), catalog(roster, own)
        return self._leader.decide(now, statuses, self._catalog[1], paused=self._growing[1] or writing_view)
