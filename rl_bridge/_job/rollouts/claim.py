"""Holding an inbox's name in the job's store, under a lease."""

import contextlib
import functools
import math
import time

import anyio
from msgspec.structs import replace

from resilience import Dropped
from resilience._membership import JobService, MemberRecord, Session, new_id, questions, records
from resilience._membership.store import Put, Store, Txn
from transport import AuthError, PeerLost, ProtocolError, TransportError
from transport._link import Server, sockets
from transport._runtime import NobodyListens

from ..._member import Joining
from . import protocol

_RENEWALS = 5  # in each lease
_DOUBT_SECONDS = 2.0


class NameClaim(Session):
    """An inbox's port, and the record that leads outboxes to it. It takes the name over from a dead inbox."""

    def __init__(self, joining: Joining, name: str) -> None:
        token, lease = joining.settings.token, joining.settings.lease
        super().__init__(joining.url, token, lease)
        self.me = protocol.InboxRecord(new_id(), name, None, 1, lease, host=self.host)
        self.topics: questions.Topics = {}
        answer = functools.partial(questions.answer, my_id=self.me.id, topics=self.topics)
        self.server = Server(token, lease, {JobService.QUESTION: answer})
        self._name, self._key, self._address = name, protocol.KEY + name, joining.address
        self.obstacle = ""
        self._lease_id = 0
        self._sure_until = 0.0
        self._holding: anyio.CancelScope | None = None

    async def open(self) -> None:
        await super().open()
        self._holding = self.tasks.start(self._hold)
        await self.changed.until(lambda: self._sure_until or self.error)
        self.check()

    @property
    def in_doubt(self) -> bool:
        """Whether it has been out of touch for so long that another inbox may have the name. From any thread."""
        return time.monotonic() > self._sure_until

    async def confirm(self) -> None:
        """Give the store a moment to settle that. If it is away, nobody else can take the name either."""
        with anyio.move_on_after(_DOUBT_SECONDS):
            await self.changed.until(lambda: self.error or not self.in_doubt)
            return
        self._sure_until = math.inf

    async def enter(self, store: Store, roster: object) -> None:
        if not self.me.address:
            await self.server.open(self._address or sockets.join(store.local_host, 0))
            self.me = replace(self.me, address=self.server.address)

    async def aclose(self) -> None:
        if self._holding:
            self._holding.cancel()
        await self.server.aclose()
        # Without the store, the lease gives the name back.
        with anyio.move_on_after(min(self.lease, 2.0)), contextlib.suppress(Exception):
            if self.store:
                await self.write(self._release)
        await super().aclose()

    def _release(self) -> Txn | None:
        if protocol.find(self.roster, self._name) != self.me:
            return None
        return Txn({self._key: None}, self.roster.revisions([self._key]))

    async def _hold(self) -> None:
        while True:
            if (store := self.store) is None:
                if not self.in_doubt:  # it is the store that is away, not this process
                    self._sure_until = time.monotonic() + self.lease
                await self.changed.wait(self.lease / _RENEWALS)
                continue
            try:
                await anyio.sleep(await self._renew(store))
            except PeerLost:
                await anyio.sleep(0.05)

    async def _renew(self, store: Store) -> float:
        """Returns the seconds until the next time."""
        started = time.monotonic()
        if not (self._lease_id and await store.renew(self._lease_id)):
            self._lease_id = await store.grant(self.lease)
        holder, record = protocol.find(self.roster, self._name), self.roster.records.get(self._key)
        if record and holder == self.me and record.lease == self._lease_id:
            self._sure_until = started + self.lease
            self.changed.notify()
            return self.lease / _RENEWALS
        if holder and holder != self.me and not await self._is_dead(holder):
            self.obstacle = (
                f"another process has {self.me.label} and does not answer; its lease has yet to end"
            )
            return 0.1
        put = Put(records.encode(self.me), self._lease_id)
        await self.attempt(store, Txn({self._key: put}, {self._key: record.revision if record else 0}))
        return 0.0

    async def _is_dead(self, holder: MemberRecord) -> bool:
        """False if there is no telling. Raises if it is alive."""
        try:
            await questions.ask(self, holder, min(self.lease, holder.lease), protocol.STATUS)
        except TransportError as error:
            # These say that its port is closed, or is someone else's by now.
            return isinstance(error, NobodyListens | ProtocolError | AuthError)
        if self._sure_until:
            raise Dropped(
                f"{self.me.label} was out of touch for its whole lease, and the one at {holder.address} has "
                "taken its name and its items"
            )
        raise ValueError(
            f"this job already has an {self.me.label}, at {holder.address}; "
            "close that one first, or give this one another name"
        )
