"""What publishers and subscribers share on the I/O thread: a membership, a port that serves readers, and a timer."""

import abc
import copy
import dataclasses
import functools
import math
import time

import anyio
import msgspec

from resilience._agreement import Failure
from resilience._layout import ShardLayout
from resilience._membership import MemberRecord, Membership, farewell, first_error
from resilience._transfer import Lendable, Read, Serving
from transport import Closed
from transport._runtime import Signal, in_thread, within

from .arguments import Joining
from .checksums import CHECKSUMS, HOLDINGS, LAYOUT, Held, Holdings, Readable, Unreadable, answer_question
from .reporting import STATUS, MemberReport, OperationStatistics, PeerStatistics, RecentDepartures, Statistics


def passed_on(error: Exception) -> Exception:
    """Mark an error that this rank raises only because another rank of its group has met it."""
    error.__dict__["passed_on"] = True
    return error


class Role(abc.ABC):
    """A publisher or a subscriber, as it runs on the I/O thread."""

    def __init__(self, joining: Joining, me: MemberRecord) -> None:
        self.joining, self.settings = joining, joining.settings
        self.membership = Membership(
            joining.url, self.settings.token, self.settings.lease, me, joining.address
        )
        self.membership.on_change = self.react
        self.membership.topics |= {
            STATUS: self._status,
            HOLDINGS: self._holdings,
            LAYOUT: self._encoded_layout,
            CHECKSUMS: functools.partial(answer_question, self.readable),
        }
        self.serving = Serving(self.membership, self.settings, self)
        self.changed = self.membership.changed
        self.trouble: str | None = None  # why the weights cannot be used
        self._departures = RecentDepartures()
        self._stopped = False
        self._wake = math.inf
        self._alarm = Signal()

    async def open(self) -> None:
        membership = self.membership
        await within(
            self.joining.timeout, membership.join, lambda: f"cannot join the job: {membership.outage}"
        )
        membership.tasks.start(self._keep_time)

    def react(self) -> None:
        """Called after every event, to bring all decisions up to date."""
        self._departures.observe(self.membership.roster)
        wake = self.step()
        if wake < self._wake:
            self._alarm.notify()
        self._wake = wake
        self.changed.notify()

    async def linger(self) -> None:
        with anyio.move_on_after(self.joining.linger):
            if not self.membership.error:
                await self.deliver()

    async def aclose(self, cause: BaseException | None) -> None:
        self._stopped = True
        self.react()
        await self.stop()
        await self.membership.leave(farewell(cause, own=not hasattr(first_error(cause), "passed_on")))
        self.membership.fail(Closed(f"{self.membership.me.label} has left the job"))
        # Without its traceback, whose frames hold the caller's weights.
        self.membership.error = copy.copy(self.membership.error)

    def statistics(self) -> Statistics:
        """Each role adds its own. Called on any thread, so it copies each collection before it looks inside."""
        membership, readers = self.membership, list(self.serving.readers)
        return Statistics(
            version=None,
            lags={},
            connected=membership.store is not None and not membership.error,
            bytes_sent=self.serving.bytes_sent,
            bytes_fetched=0,
            snapshot_bytes=0,
            plans_made=0,
            peers=tuple(PeerStatistics(r.link.control.peer, r.link.name, True, r.rate) for r in readers),
            operations=tuple(
                OperationStatistics(kind, outcome, total.count, total.seconds, total.bytes)
                for (kind, outcome), total in sorted(membership.recorder.totals.copy().items())
            ),
        )

    async def _keep_time(self) -> None:
        while True:
            await self._alarm.wait(self._wake - time.monotonic())
            if self._wake <= time.monotonic():
                self._wake = math.inf
                self.react()

    async def _status(self, _: bytes) -> bytes:
        counters = dataclasses.replace(self.statistics(), lags={}, operations=())  # the roster has the lags
        return msgspec.msgpack.encode(MemberReport(counters, self.trouble, self._departures.report()))

    async def _holdings(self, _: bytes) -> bytes:
        try:
            return msgspec.msgpack.encode(Holdings(list(self.readable())))
        except Unreadable as why:
            return msgspec.msgpack.encode(Holdings([], str(why)))

    async def _encoded_layout(self, digest: bytes) -> bytes:
        layout = self.layout(digest)
        return await in_thread(lambda: layout.encoded) if layout else b""

    @abc.abstractmethod
    def step(self) -> float:
        """Act on the present state, and return the time at which to look again."""

    @abc.abstractmethod
    async def deliver(self) -> None: ...

    @abc.abstractmethod
    async def stop(self) -> None: ...

    @abc.abstractmethod
    def layout(self, digest: bytes) -> ShardLayout | None: ...

    @abc.abstractmethod
    def find(self, read: Read) -> Lendable | Failure: ...

    @abc.abstractmethod
    def readable(self) -> dict[Held, Readable]:
        """The versions that `verify` may read. Raises `Unreadable` with the reason if there can be none."""

    def buffers(self) -> list[int]:
        return []
