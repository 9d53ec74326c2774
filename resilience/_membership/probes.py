"""Seeing a crash at once, on any store: each member keeps an idle connection to the next two in a ring.

A closed connection alone may be a cut. Only a port that then refuses, or answers as someone else, proves a death.
Silence proves nothing here, and is left to the lease.
"""

import bisect
import contextlib
from collections.abc import Awaitable, Callable

import anyio
import msgspec

from transport import TransportError
from transport._link import Connection
from transport._runtime import NobodyListens, Tasks

from .._errors import Dropped
from .._services import JobService
from .records import TRAINER, MemberRecord
from .roster import Roster
from .session import Session

_NEIGHBOURS = 2


class _Identity(msgspec.Struct):
    id: str


_identities = msgspec.msgpack.Decoder(_Identity)


class Probes:
    """The connections with which one member watches its neighbours."""

    def __init__(self, session: Session, on_death: Callable[[MemberRecord], Awaitable[None]]) -> None:
        self._session, self._on_death = session, on_death
        self._watching: dict[str, anyio.CancelScope] = {}
        self.tasks = Tasks()

    @staticmethod
    async def answer(connection: Connection, my_id: str) -> None:
        connection.post(_Identity(my_id))
        await connection.receive(_identities)

    def follow(self, roster: Roster, me: MemberRecord, *, host: bool = False) -> None:
        """With `host`, also watch the trainer's first rank, which is where a coordinator usually runs."""
        members, ring = roster.members, roster.ring
        at = bisect.bisect(ring, me.id)
        following = (ring[at : at + _NEIGHBOURS] + ring[:_NEIGHBOURS])[:_NEIGHBOURS]
        if host and TRAINER in roster.views:
            following += roster.views[TRAINER].members[:1]
        chosen = {i for i in following if i != me.id and i in members and self._session.reaches(members[i])}
        for member_id in self._watching.keys() - chosen:
            self._watching.pop(member_id).cancel()
        for member_id in chosen - self._watching.keys():
            self._watching[member_id] = self.tasks.start(self._watch, members[member_id])

    async def probe(self, member: MemberRecord, *, stay: bool = False) -> bool | None:
        """Whether the member is alive, or None if there is no telling. With `stay`, wait until it is lost."""
        try:
            connection = await self._session.dial(member, JobService.PROBE)
        except TransportError as error:
            return False if isinstance(error, NobodyListens) else None
        try:
            with contextlib.suppress(TransportError):
                alive = (await connection.receive(_identities)).id == member.id
                if alive and stay:
                    await connection.receive(_identities)
                return alive
        finally:
            await connection.aclose()
        return None

    async def _watch(self, member: MemberRecord) -> None:
        delay = 0.005
        while True:
            started = anyio.current_time()
            if await self.probe(member, stay=True) is False:
                with contextlib.suppress(Dropped):  # then it is no longer this member's business
                    await self._on_death(member)
            delay = 0.005 if anyio.current_time() - started > 1 else min(2 * delay, 1.0)
            await anyio.sleep(delay)
