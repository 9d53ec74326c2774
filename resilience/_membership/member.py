"""One member's life in the job: joining, its lease, its share of the bookkeeping, and leaving."""

import contextlib
import functools
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any

import anyio
from msgspec.structs import replace

from transport import PeerLost
from transport._link import Server, sockets
from transport._runtime import fault_point, recording
from transport._runtime.recorder import FAILED

from .._errors import Dropped, LayoutError
from .._services import JobService
from . import formation, questions, transactions
from .departures import DIED, LEFT, SILENT, Cause, Reason
from .events import MemberRecorder
from .probes import Probes
from .records import MEMBER, TRAINER, VIEW, MemberRecord, View
from .roster import Roster
from .session import BARRED_SECONDS, Session
from .state import MemberState, News
from .store import Store, Txn
from .summary import Summariser
from .witness import Witness, owner

log = logging.getLogger("resilience")
_RENEWALS = 5  # in each lease
_RETURN = 2.0  # seconds that a rank gets to join again after a stall, however short the lease


def new_id() -> str:
    return secrets.token_hex(8)


class Membership(Session):
    """A session that has a record in the job, keeps its lease, and answers on a port of its own."""

    def __init__(self, url: str, token: bytes, lease: float, me: MemberRecord, address: str | None) -> None:
        super().__init__(url, token, lease)
        self.me = replace(me, lease=lease, host=self.host)
        self._address = address or os.environ.get("RL_BRIDGE_ADDRESS")
        if self._address:
            sockets.parse(self._address)
        self.server = Server(token, lease, {JobService.PROBE: functools.partial(Probes.answer, my_id=me.id)})
        self.topics: questions.Topics = {}
        self.recorder = MemberRecorder(owner(self.me), token)
        self._witness = Witness(self.recorder, me)
        self.topics["trace"] = self._trace
        self.server.handlers[JobService.QUESTION] = functools.partial(
            questions.answer, my_id=me.id, topics=self.topics
        )
        self.may_grow: Callable[[], bool] = lambda: True
        self.on_return: Callable[[], None] = lambda: None  # to a team that has gone on without it
        self.duty: Callable[[], Txn | None] = lambda: None  # the owner's own record
        self._probes = Probes(self, self._on_death)
        self.writing_view = False
        self._lease_id = self._returns = 0
        self._state = MemberState.NEW
        self._ticked = self._renewed = time.monotonic()
        self._stall = 0.0  # its length, until the store has answered
        self._seat: View | None = None  # the last view that it had a seat in
        self._refused: Reason | None = None
        self._waited_in: str | None = None
        self._dead: dict[str, MemberRecord] = {}  # and not yet expelled
        self._settled_at = 0.0
        self._probed = -1
        self._reformed: object = None
        self._summarising: tuple[Store, Summariser] | None = None

    @property
    def view(self) -> View | None:
        """The team's view, if this member has a seat in it."""
        view = self.roster.views.get(self.me.team)
        return view if view and self.me.id in view.seats and not self.error else None

    async def join(self) -> None:
        recording.start(self.recorder)
        await self.open()
        while clash := formation.conflicts(self.roster, self.me.team).get(self.me.id):
            other, how = clash
            self._outage = f"{how}, and that process does not answer"
            alive = await self._answers(other)
            if alive and formation.conflicts(self.roster, self.me.team).get(self.me.id) == clash:
                if (other.rank, other.world_size) == (self.me.rank, self.me.world_size):
                    text = f"was refused as a duplicate of the one at {other.address}"
                    self._refused = Reason(Cause.DUPLICATE, f"{text}. {formation.remedy(other.team)}")
                raise LayoutError(how)
            self.check()
        self._hear(News.RANK_FREE)
        await self.write(self._reform)
        self.tasks.start(self._keep_books)
        await recording.save(self.recorder)

    async def _answers(self, other: MemberRecord) -> bool:
        """Whether a member that stands in the way is alive. If not, the roster may have lost it on return."""
        alive = await self._probes.probe(other)
        if alive is None:
            await self.changed.wait(0.1)  # if it is frozen, its lease will end
        elif not alive:
            await self.expel([other.id], DIED)
        return bool(alive)

    async def confirm(self) -> None:
        """Raise if this member was dropped. After a stall, first give the store a lease to say so."""
        if self._state.in_doubt or self._long_ago(self._ticked):
            self._tick()
            with anyio.move_on_after(self.lease):
                await self.changed.until(lambda: self.error or not self._state.in_doubt)
            if self.store is None:  # it has had its chance, and later calls must not wait for it again
                self._hear(News.STORE_AWAY)
        self.check()

    async def update(self, **fields: Any) -> None:
        """Change this member's record. On return the roster has all that was written before."""
        self.me = replace(self.me, **fields)
        await self.write(lambda: transactions.register(self.roster, self.me, self._lease_id))

    async def catch_up(self) -> None:
        """Bring the roster and the team's view up to date, as far as the store allows."""
        if self.store:
            with anyio.move_on_after(self.lease):
                await self.update()
                await self.write(self._reform)
        # Collectives hold the other ranks back during a stall, so they get here just as that rank wakes.
        if (
            (view := self.view)
            and self._waited_in != view.id
            and formation.lacks_only_silent(self.roster, view)
        ):
            self._waited_in = view.id
            with anyio.move_on_after(max(self.lease, _RETURN)):
                await self.changed.until(lambda: not self.view or self.view.active)

    async def leave(self, reason: Reason = LEFT) -> None:
        """Say goodbye if the store is there. Otherwise the lease says it."""
        reason = self._refused or reason
        # It may quote the caller's error, and all members will read it.
        reason = reason._replace(text=self.recorder.clean(reason.text))
        self.recorder.close(detail=reason.text, cause=reason.cause, left_on=reason.left_on)
        with anyio.CancelScope(shield=True):
            await self._probes.tasks.stop()
            with anyio.move_on_after(min(self.lease, 2.0)), contextlib.suppress(Exception):
                if self.store:
                    await self.expel([self.me.id], reason)
            await self.aclose()
            await self._probes.tasks.stop()
            await self.server.aclose()
            await recording.stop(self.recorder)

    def notify(self) -> None:
        if self.error:
            self._probes.tasks.cancel()
        elif self._state.admitted and self._probed != self.roster.structure:
            self._probed, self._seat = self.roster.structure, self.view or self._seat
            self._probes.follow(self.roster, self.me)
        super().notify()

    def heard(self, keys: Iterable[str] | None) -> None:
        if keys is None:
            self.recorder.note("store")
            self._witness.connected(self.roster)
        else:
            self._witness.heard(self.roster, keys)

    def lost_store(self, error: PeerLost) -> None:
        self.recorder.note("store", FAILED, str(error))
        if self._state.admitted:
            self._probes.follow(self.roster, self.me, host=True)
        for member_id in self._dead:
            self._witness.note_loss(member_id, DIED)

    @property
    def outage(self) -> str:
        deaths = [f"{member.label} has died or exited" for member in self._dead.values() if not self.store]
        return "; ".join([*deaths, self._outage])

    async def _on_death(self, member: MemberRecord) -> None:
        """The store may have died with it, and then nobody else will say so."""
        self._dead[member.id] = member
        try:
            if self.store is None:
                self._witness.note_loss(member.id, DIED)
            await self.expel([member.id], DIED)
        finally:
            del self._dead[member.id]

    def fail(self, error: Exception) -> None:
        if not (self.error or self.recorder.closed):
            self.recorder.note("ended", FAILED, str(error), error=type(error).__name__)
        super().fail(error)

    async def _trace(self, question: bytes) -> bytes:
        return self.recorder.dump()

    def doubtful(self) -> bool:
        if (last := self.roster.departed.get(self.me.id)) and MEMBER + self.me.id in self.roster.records:
            raise self._dropped(last.reason)
        if lapsed := self.me.id not in self.roster.members:
            self._hear(News.RECORD_GONE)
        return lapsed

    async def enter(self, store: Store, roster: Roster) -> None:
        if not self.me.address:
            await self.server.open(self._address or sockets.join(store.local_host, 0))
            self.me = replace(self.me, address=self.server.address)
            self.tasks.start(self._keep_lease)
        while not (self.me.id in roster.members and await self._renew_lease(store)):
            due = roster.revision + 1
            if self.me.id not in roster.members:
                due = await self._register(store, roster) or due
            with anyio.move_on_after(self.lease):
                while roster.revision < due:
                    roster.apply(await store.changes())
            if record := roster.records.get(MEMBER + self.me.id):
                self._lease_id = record.lease  # an attempt whose answer was lost may be the one that landed
        if self._returns != self.me.returns:
            self._returns = self.me.returns
            self._log_return()
        self._hear(News.REGISTERED)
        self._probed, self._reformed = -1, None

    async def _renew_lease(self, store: Store) -> bool:
        """Whether the lease stands now. It asks again after an answer so old that the lease may have ended since."""
        while asked := await store.renew(self._lease_id):
            fault_point("member.renewed")
            self._tick()
            if not self._long_ago(asked):
                self._renewed = asked
                return True
        return False

    async def _register(self, store: Store, roster: Roster) -> int | None:
        self._tick()
        first = self._state is MemberState.NEW
        why = None if first else await self._verdict(store, roster)
        if why:
            self._return(roster, why)
        elif not first:
            self._settle()
        self._lease_id = await store.grant(self.lease)
        return await store.commit(
            transactions.come_back(roster, self.me, self._lease_id)
            if why
            else transactions.restore(self.roster, roster, self.me, self._lease_id)
        )

    async def _verdict(self, store: Store, roster: Roster) -> Reason | None:
        def judged() -> Reason | None:
            stalled = self._state.in_doubt and self._stall > 0
            return transactions.verdict(self.roster, roster, self.me, stalled=stalled)

        # A store that has lost the view cannot say whether the team lives, until its other ranks are back.
        silent = (why := judged()) and why.cause == Cause.SILENT
        if silent and self._seat and transactions.has_lost(roster, self.me.team, self._seat):
            with anyio.move_on_after(self.lease):
                while not self._may_return(roster):
                    roster.apply(await store.changes())
        return judged()

    def _settle(self) -> None:
        """Have the others wait for those who may be on their way back too."""
        self.me = replace(self.me, settling=True)
        # A member with a longer lease takes longer to notice that the store went away.
        longest = max([self.lease, *(member.lease for member in self.roster.members.values())])
        self._settled_at = time.monotonic() + longest

    def _return(self, roster: Roster, why: Reason) -> None:
        """Get ready to join again under the same id, or raise `Dropped`."""
        me, stored = self.me, roster.views.get(self.me.team)
        recent = time.monotonic() - self._renewed < BARRED_SECONDS  # or an exclusion may have been forgotten
        if not (why.cause == Cause.SILENT and recent and self._may_return(roster)):
            raise self._dropped(why)
        self._witness.note_loss(me.id, why)
        self.me = replace(me, returns=self._returns + 1)
        if stored != self._seat:
            self.on_return()
        elif me.standing or (me.team == TRAINER and me.world_size > 1):
            self._settle()  # nobody has rewritten the view, so all its ranks were silent

    def _log_return(self) -> None:
        how = "cut off from the job, or starved of CPU"
        if self._stall:
            how = f"stalled for {self._stall:.1f} s (a call held the GIL, or the process was stopped)"
        log.warning(
            "%s was dropped after it had been %s, and has joined again. To avoid that, raise lease= (now %g s)",
            *(self.me.label, how, self.lease),
        )
        fault_point("member.returning")

    def _may_return(self, roster: Roster) -> bool:
        return formation.seat_free(roster, self.me, self._seat)

    def _dropped(self, reason: Reason) -> Dropped:
        if not self.recorder.closed:  # its own goodbye is no news
            log.warning("dropped from the job: %s %s", self.me.label, reason.text)
            self._witness.note_departure(self.me, reason)
        return Dropped(
            f"{self.me.label} was dropped from the job: it {reason.text}. Enter a new one to join again"
        )

    def _hear(self, news: News) -> None:
        doubted, self._state = self._state.in_doubt, self._state.after(news)
        if not self._state.in_doubt and news is not News.STORE_AWAY:
            self._stall = 0.0
            if doubted:
                self.changed.notify()

    def _long_ago(self, moment: float) -> bool:
        """Whether the lease may have ended since, given that the last renewal before it may never have left."""
        return time.monotonic() - moment > self.lease * (1 - 1 / _RENEWALS)

    def _tick(self) -> None:
        now = time.monotonic()
        if self._long_ago(self._ticked):
            self._stall = max(self._stall, now - self._ticked)
            self._hear(News.STALL)
        self._ticked = now

    async def _keep_lease(self) -> None:
        async def renew() -> None:
            """It may outlast its turn, or with a slow store no answer would ever be heard."""
            with anyio.move_on_after(self.lease * (1 - 1 / _RENEWALS)), contextlib.suppress(PeerLost):
                if self.store and await self._renew_lease(self.store):
                    self._hear(News.RENEWED)

        while True:
            self._tick()
            self.tasks.start(renew)
            if self.me.settling and time.monotonic() > self._settled_at:
                self.me = replace(self.me, settling=False)
                self.changed.notify()
            await anyio.sleep(self.lease / _RENEWALS)

    def _reform(self) -> Txn | None:
        return transactions.reform(self.roster, self.me, new_id(), time.time(), may_grow=self.may_grow())

    def _next_duty(self) -> Txn | None:
        roster = self.roster
        if roster.members.get(self.me.id, self.me) != self.me:
            return transactions.register(roster, self.me, self._lease_id)
        if self.me.returns and not self.view and self.me.id in formation.conflicts(roster, self.me.team):
            raise self._dropped(SILENT)  # a replacement has come at the same moment
        if txn := self.duty():
            return txn
        tidies, run = roster.first == self.me.id, roster.head and roster.head.stamp.run
        state = roster.structure_of(self.me.team), run, self.may_grow(), tidies and roster.structure
        # At scale, most changes are versions or other teams', which need none of this.
        if self._reformed != state:
            if txn := self._reform() or transactions.tidy(roster, self.me):
                return txn
            self._reformed = state
        return None

    def _summary(self, store: Store) -> tuple[Txn | None, float]:
        """What to write, or else when to ask again."""
        if self.roster.first != self.me.id:
            return None, math.inf
        if self._summarising is None or self._summarising[0] is not store:
            self._summarising = store, Summariser()
            store.watch_quiet()
        summariser = self._summarising[1]
        return summariser.decide(self.roster, time.monotonic()), summariser.wake

    async def _keep_books(self) -> None:
        self.notify()
        while True:
            store, txn, wake = self.store, None, math.inf
            if store and not (txn := self._next_duty()):
                txn, wake = self._summary(store)
            if store and txn:
                self.writing_view = VIEW + self.me.team in txn.writes
                await self.attempt(store, txn)
                if self.writing_view:
                    self.writing_view = False
                    self.notify()
            else:
                await self.changed.wait(wake - time.monotonic())
