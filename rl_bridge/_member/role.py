"""What publishers and subscribers share on the I/O thread: a membership, a port that serves readers, and a timer."""

import abc
import copy
import math
import os
import time
from dataclasses import dataclass

import anyio

from resilience._agreement import Failure
from resilience._layout import ShardLayout
from resilience._membership import MemberRecord, Membership, farewell, first_error, is_group
from resilience._transfer import Lendable, Read, Serving
from transport import Closed
from transport._link import Settings
from transport._runtime import Signal, within

from .checksums import Hasher, Held, Readable
from .counters import Counters
from .reporting import Reporter

_entered: list["Role"] = []
os.register_at_fork(after_in_child=_entered.clear)


def entered() -> list["Role"]:
    """This process's publishers and subscribers. From any thread."""
    return list(_entered)


def passed_on(error: Exception) -> Exception:
    """Mark an error that this rank raises only because another rank of its group has met it."""
    error.__dict__["passed_on"] = True
    return error


@dataclass(frozen=True)
class Joining:
    """The arguments that both roles take."""

    url: str
    settings: Settings
    address: str | None
    linger: float
    timeout: float | None


class Role(abc.ABC):
    """A publisher or a subscriber, as it runs on the I/O thread."""

    def __init__(self, joining: Joining, me: MemberRecord) -> None:
        self.joining, self.settings = joining, joining.settings
        self.membership = Membership(
            joining.url, self.settings.token, self.settings.lease, me, joining.address
        )
        self.membership.on_change, self.membership.on_return = self.react, self._returned
        self.serving = Serving(self.membership, self.settings, self)
        self.changed = self.membership.changed
        self._reporter = Reporter(self)
        Hasher(self)  # it registers itself with the membership
        self.trouble: str | None = None  # why the weights cannot be used
        self._wake = math.inf
        self._alarm = Signal()

    async def open(self) -> None:
        membership = self.membership
        await within(
            self.joining.timeout, membership.join, lambda: f"cannot join the job: {membership.outage}"
        )
        membership.tasks.start(self._keep_time)
        _entered.append(self)

    def react(self) -> None:
        """Called after every event, to bring all decisions up to date."""
        self._reporter.observe()
        wake = self.step()
        if wake < self._wake:
            self._alarm.notify()
        self._wake = wake
        self.changed.notify()

    def _returned(self) -> None:
        me = self.membership.me
        if is_group(me.team) and me.world_size > 1:
            self.trouble = f"{me.label} was silent for its whole lease, and its group has changed since"

    async def linger(self) -> None:
        """Before a clean exit, see that nothing is lost by it."""
        with anyio.move_on_after(self.joining.linger):
            if not self.membership.error:
                await self.deliver()

    async def aclose(self, cause: BaseException | None) -> None:
        if self in _entered:
            _entered.remove(self)
        await self.stop()
        await self.membership.leave(farewell(cause, own=not hasattr(first_error(cause), "passed_on")))
        self.membership.fail(Closed(f"{self.membership.me.label} has left the job"))
        # Without its traceback, whose frames hold the caller's weights.
        self.membership.error = copy.copy(self.membership.error)

    async def _keep_time(self) -> None:
        while True:
            await self._alarm.wait(self._wake - time.monotonic())
            if self._wake <= time.monotonic():
                self._wake = math.inf
                self.react()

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

    @abc.abstractmethod
    def counters(self) -> Counters:
        """Called on any thread."""

    def buffers(self) -> list[int]:
        return []
