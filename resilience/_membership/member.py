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
from transport._link import Server, Service, sockets
from transport._runtime import recording
from transport._runtime.recorder import FAILED, Recorder

from .._errors import Dropped, LayoutError
from . import formation, questions, transactions
from .probes import Probes
from .records import LEFT, MEMBER, VIEW, Member, View
from .roster import Roster
from .session import Session
from .store import Store, Txn
from .summary import Summariser
from .witness import Witness, owner

log = logging.getLogger("resilience")
DIED = "has died: its connection closed, and its port is gone"
_RENEWALS = 5  # in each lease


def new_id() -> str:
    return secrets.token_hex(8)


class Membership(Session):
    def __init__(self, url: str, token: bytes, lease: float, me: Member, address: str | None) -> None:
        super().__init__(url, token, lease)
        self.me = replace(me, lease=lease, host=self.host)
        self._address = address or os.environ.get("RL_BRIDGE_ADDRESS")
        if self._address:
            sockets.parse(self._address)
        self.server = Server(token, lease, {Service.PROBE: functools.partial(Probes.answer, my_id=me.id)})
        self.topics: questions.Topics = {}
        self.recorder = Recorder(owner(self.me), token)
        self._witness = Witness(self.recorder, me)
        self.topics["trace"] = self._trace
        self.server.handlers[Service.QUESTION] = functools.partial(
            questions.answer, my_id=me.id, topics=self.topics
        )
        self.may_grow: Callable[[], bool] = lambda: True
        self.duty: Callable[[], Txn | None] = lambda: None  # the owner's own record
        self._probes = Probes(self, lambda member: self.expel([member.id], DIED))
        self.writing_view = False
        self._lease_id = 0
        self._registered = self._admitted = self._lapsed = self._stalled = False
        self._ticked = time.monotonic()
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
            self.outage = f"{how}, and that process does not answer"
            alive = await self._probes.probe(other)
            if alive is False:
                await self.expel([other.id], DIED)
            elif alive and formation.conflicts(self.roster, self.me.team).get(self.me.id) == clash:
                raise LayoutError(how)
            else:
                await self.changed.wait(0.1)  # if it is frozen, its lease will end
            self.check()
        self._admitted = True
        await self.write(self._reform)
        self.tasks.start(self._keep_books)
        await recording.save(self.recorder)

    async def confirm(self) -> None:
        """Raise if this member was dropped. After a stall, first give the store a lease to say so."""
        if self._stalled or self._lapsed or time.monotonic() - self._ticked > self.lease:
            self._tick()
            with anyio.move_on_after(self.lease):
                await self.changed.until(lambda: self.error or not (self._stalled or self._lapsed))
            if self.store is None:  # it has had its chance, and later calls must not wait for it again
                self._stalled = self._lapsed = False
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

    async def leave(self, reason: str = LEFT) -> None:
        """Say goodbye if the store is there. Otherwise the lease says it."""
        reason = self.recorder.clean(reason)  # it may quote the caller's error, and all members will read it
        self.recorder.close(detail=reason)
        with anyio.CancelScope(shield=True):
            await self._probes.tasks.stop()
            with anyio.move_on_after(min(self.lease, 2.0)), contextlib.suppress(Exception):
                if self.store and self._admitted:
                    await self.expel([self.me.id], reason)
                elif self.store:
                    await self.write(lambda: Txn({MEMBER + self.me.id: None}))
            await self.aclose()
            await self._probes.tasks.stop()
            await self.server.aclose()
            await recording.stop(self.recorder)

    def notify(self) -> None:
        if self.error:
            self._probes.tasks.cancel()
        elif self._admitted and self._probed != self.roster.structure:
            self._probed = self.roster.structure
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

    def fail(self, error: Exception) -> None:
        if not (self.error or self.recorder.closed):
            self.recorder.note("ended", FAILED, str(error), error=type(error).__name__)
        super().fail(error)

    async def _trace(self, question: bytes) -> bytes:
        return self.recorder.dump()

    def doubtful(self) -> bool:
        if (last := self.roster.departed.get(self.me.id)) and MEMBER + self.me.id in self.roster.records:
            raise self._dropped(last.gone)
        self._lapsed = self.me.id not in self.roster.members
        return self._lapsed

    async def enter(self, store: Store, roster: Roster) -> None:
        if not self.me.address:
            await self.server.open(self._address or sockets.join(store.local_host, 0))
            self.me = replace(self.me, address=self.server.address)
            self.tasks.start(self._renew)
        while not (self.me.id in roster.members and await store.renew(self._lease_id)):
            due = roster.revision + 1
            if self.me.id not in roster.members:
                due = await self._register(store, roster) or due
            with anyio.move_on_after(self.lease):
                while roster.revision < due:
                    roster.apply(await store.changes())
            if record := roster.records.get(MEMBER + self.me.id):
                self._lease_id = record.lease  # an attempt whose answer was lost may be the one that landed
        self._registered, self._lapsed, self._stalled = True, False, False
        self._probed, self._reformed = -1, None

    async def _register(self, store: Store, roster: Roster) -> int | None:
        self._tick()
        if self._registered:
            if why := transactions.verdict(self.roster, roster, self.me, stalled=self._stalled):
                raise self._dropped(why)
            self.me = replace(self.me, settling=True)
            # A member with a longer lease takes longer to notice that the store went away.
            longest = max([self.lease, *(member.lease for member in self.roster.members.values())])
            self._settled_at = time.monotonic() + longest
        self._lease_id = await store.grant(self.lease)
        return await store.commit(transactions.restore(self.roster, roster, self.me, self._lease_id))

    def _dropped(self, reason: str | None) -> Dropped:
        if not (reason or "").startswith("left "):  # its own goodbye is no news
            log.warning("dropped from the job: %s %s", self.me.label, reason)
            self._witness.note_departure(self.me, reason or "")
        return Dropped(
            f"{self.me.label} was dropped from the job: it {reason}. Enter a new one to join again"
        )

    def _tick(self) -> None:
        now = time.monotonic()
        self._stalled |= now - self._ticked > self.lease * (1 - 1 / _RENEWALS)
        self._ticked = now

    async def _renew(self) -> None:
        while True:
            self._tick()
            doubted = self._stalled
            with anyio.move_on_after(self.lease / _RENEWALS) as interval:
                with contextlib.suppress(PeerLost):
                    # An answer that was on its way before a stall says nothing about the time since.
                    if self.store and await self.store.renew(self._lease_id) and doubted:
                        self._stalled = False
                        self.changed.notify()
                if self.me.settling and time.monotonic() > self._settled_at:
                    self.me = replace(self.me, settling=False)
                    self.changed.notify()
                await anyio.sleep_until(interval.deadline)

    def _reform(self) -> Txn | None:
        return transactions.reform(self.roster, self.me, new_id(), time.time(), may_grow=self.may_grow())

    def _next_duty(self) -> Txn | None:
        roster = self.roster
        if roster.members.get(self.me.id, self.me) != self.me:
            return transactions.register(roster, self.me, self._lease_id)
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
