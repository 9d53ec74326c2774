"""The connections within a team: statuses go up to the leader, and orders come down.

Each message is its sender's whole state, so after a cut only the latest one is sent again. The store is not
involved, and a team goes on without it.
"""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel
import msgspec

from transport import TransportError
from transport._link import Connection, wire
from transport._runtime import Tasks

from .._services import JobService
from .departures import Cause, Reason
from .member import Membership
from .records import View

S = TypeVar("S", bound=msgspec.Struct)
O = TypeVar("O", bound=msgspec.Struct)  # noqa: E741


class _Join(msgspec.Struct):
    view: str
    member: str


_joins = msgspec.msgpack.Decoder(_Join)


class Team(Generic[S, O]):
    """The connections between a team's ranks and its first rank."""

    def __init__(
        self, membership: Membership, status: type[S], order: type[O], on_change: Callable[[], None]
    ) -> None:
        self.view: View | None = None
        self.statuses: dict[str, S] = {}  # on the leader
        self.order: O | None = None
        self.cut_off: str | None = None  # set once the leader has been out of reach for two leases
        self._membership, self._on_change = membership, on_change
        self._statuses, self._orders = msgspec.msgpack.Decoder(status), msgspec.msgpack.Decoder(order)
        self._status: S | None = None
        self._leader: Connection | None = None
        self._followers: dict[str, Connection] = {}
        self._noted: dict[str, tuple[int, int]] = {}
        self.tasks = Tasks(membership.fail)
        membership.server.handlers[JobService.TEAM] = self._lead

    @property
    def leading(self) -> bool:
        return self.view is not None and self.view.members[0] == self._membership.me.id

    def enter(self, view: View | None) -> None:
        """Forget the last view, and connect for this one."""
        self.view, self.statuses, self.order, self._status, self.cut_off = view, {}, None, None, None
        self._leader, self._followers, self._noted = None, {}, {}
        self.tasks.cancel()
        if view and not self.leading:
            self.tasks.start(self._follow, view)

    def report(self, status: S) -> bool:
        """Whether that was news."""
        if status == self._status:
            return False
        self._status = status
        if self.leading:
            self.statuses[self._membership.me.id] = status
        elif self._leader:
            self._leader.post(status)
        return True

    def announce(self, order: O) -> bool:
        """Whether that was news."""
        if order == self.order:
            return False
        self.order = order
        if self._followers:
            frame = wire.frame(order)
            for connection in self._followers.values():
                connection.post_frame(frame)
        return True

    def note_progress(self, member: str, run: int, version: int) -> None:
        """On the leader, whose record then speaks for a rank whose own dump is lost."""
        if self._noted.get(member) != (run, version) and member != self._membership.me.id:
            self._noted[member] = run, version
            self._membership.recorder.note("report", peer=member, run=run, version=version)

    async def _lead(self, connection: Connection) -> None:
        join = await connection.receive(_joins)
        while not (self.view and self.view.id == join.view):  # the follower may have heard of it first
            connection.check()
            await self._membership.changed.wait(0.5)
        view = self.view
        if other := self._followers.get(join.member):
            # Either may be the one that the follower has given up. If it is this one, the follower dials again.
            other.fail(TransportError(f"{other.peer} has connected again"))
        self._followers[join.member] = connection
        if self.order:
            connection.post(self.order)
        while True:
            status = await connection.receive(self._statuses)
            if self.view is not view or self._followers.get(join.member) is not connection:
                return
            self.statuses[join.member] = status
            self._on_change()

    async def _follow(self, view: View) -> None:
        membership = self._membership
        leader = membership.roster.members.get(view.members[0], membership.me)
        patience = 2 * max(membership.lease, leader.lease, 1.5)  # a frozen leader's lease ends well before
        lost_at = stuck_at = delay = 0.0
        while True:
            try:
                connection = await self._dial(view)
                try:
                    while True:
                        order = await connection.receive(self._orders)
                        await anyio.lowlevel.checkpoint_if_cancelled()  # the view may have ended meanwhile
                        self.order, self.cut_off = order, None
                        lost_at = stuck_at = delay = 0.0
                        self._on_change()
                finally:
                    if self._leader is connection:
                        self._leader = None
                    await connection.aclose()
            except TransportError as error:
                now = time.monotonic()
                lost_at = lost_at or now
                stuck_at = 0.0 if membership.store is None or membership.roster.settling else stuck_at or now
                if now - lost_at > patience:
                    self.cut_off = str(error)
                    self._on_change()
                if stuck_at and now - stuck_at > patience:
                    # Both keep their leases yet cannot talk. One has to go, or the team would wait forever.
                    reason = Reason(Cause.CUT_OFF, f"was cut off from its first rank ({error})")
                    await membership.expel([membership.me.id], reason)
            delay = min(2 * delay + 0.005, 0.25)
            await anyio.sleep(delay)

    async def _dial(self, view: View) -> Connection:
        membership = self._membership
        connection = await membership.dial(view.members[0], JobService.TEAM)
        if self.view is view:
            connection.post(_Join(view.id, membership.me.id))
            if self._status:
                connection.post(self._status)
            self._leader = connection
        return connection
