"""A trainer rank on the I/O thread that can also trade with the others."""

from resilience._membership import MemberRecord

from ..._member import Joining
from ..publishing import Policy, Publishing
from .channels import PartChannels
from .contributions import Board
from .exchange import Exchange


class ExchangingPublisher(Publishing):
    """A trainer rank that also exchanges LoRA factors and FP8 maxima."""

    def __init__(self, joining: Joining, me: MemberRecord, policy: Policy) -> None:
        super().__init__(joining, me, policy)
        channels = PartChannels(self.membership, self.settings)
        self.board = Board(self.membership, channels, self._published)
        self.exchange = Exchange(self.membership, channels, self.board)
        self.needed_by_others = False

    async def formed(self) -> None:
        """Wait until every rank has joined, unless that can no longer happen."""
        self.exchange.awaited = set()
        await self.membership.confirm()
        if self.retention.broken:
            await self.membership.catch_up()  # a new run may have begun a moment ago
        await self.changed.until(
            lambda: self.board.term is not None or self.retention.broken or self.membership.error
        )

    def why_waiting(self) -> str | None:
        if self.board.term is None:
            return "needs data from other trainer ranks, but not all of them have joined"
        late = sorted(map(self.membership.roster.label, self.exchange.awaited))
        return (
            f"needs data from other ranks, and these have not reached it: {', '.join(late[:8])}"
            if late
            else None
        )

    def step(self) -> float:
        wake, view, tally = super().step(), self._view, self._team.order
        complete = -1 if tally is None or tally.complete is None else tally.complete
        self.board.follow(view.term if view and view.active else None, complete)
        return wake

    async def deliver(self) -> None:
        """A rank that left at once would fail the `publish` of those that are still trading."""
        if self.needed_by_others:
            await self.changed.until(self._settled)
        await super().deliver()

    async def stop(self) -> None:
        await super().stop()
        await self.exchange.aclose()

    def _settled(self) -> bool:
        ticket, tally = self.tracking.last, self._team.order
        if ticket is None or self.board.term is None or ticket.term != self.board.term:
            return True
        limits = [] if tally is None else [tally.complete, (tally.floor or 0) - 1]
        return any(limit is not None and limit >= ticket.delivery.version for limit in limits)

    def _published(self, member: str) -> int | None:
        if member == self.membership.me.id:
            return max((s.version for s in self.snapshots.all if s.term == self.retention.term), default=None)
        status = self._team.statuses.get(member)
        return status.snapshots[-1][0] if status and status.snapshots else None
