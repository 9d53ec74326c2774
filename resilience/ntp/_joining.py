"""What a training rank finds out before it takes a seat."""

from .._errors import LayoutError
from .._membership import MEMBER, MemberRecord, Membership, Roster


class TrainingMembership(Membership):
    """The membership of a training rank, which must not be misled by what an earlier job has left."""

    async def open(self) -> None:
        await super().open()
        # If all ranks of a job died, their records would lend the next one their seats, and say that it had
        # begun and lost its state.
        while (eldest := self._eldest(leavers=True)).id != self.me.id and self.reaches(eldest):
            self._outage = f"{eldest.label} does not answer at {eldest.address}"
            if await self._answers(eldest):
                break
        eldest = self._eldest(leavers=False)
        if eldest.standing and self.me.standing and eldest.standing.setup != self.me.standing.setup:
            raise LayoutError(
                f"{self.me.label} and {eldest.label} must be given the same splits, degrees, batch, "
                "shrink_batch, min_degree, bucket_bytes and power settings"
            )

    def _may_return(self, roster: Roster) -> bool:
        """With its own state if nobody has gone on without it, and otherwise only if there is state to fetch."""
        missed_nothing = roster.views.get(self.me.team) == self._seat
        training = any(m.standing and not m.leaving for m in roster.members.values())
        return (missed_nothing or training) and super()._may_return(roster)

    def _eldest(self, *, leavers: bool) -> MemberRecord:
        self.check()
        ranks = [m for m in self.roster.members.values() if m.standing and (leavers or not m.leaving)]
        return min(ranks, key=lambda m: self.roster.records[MEMBER + m.id].created, default=self.me)
