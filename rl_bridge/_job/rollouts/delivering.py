"""An outbox's items, and its connection to whichever inbox has the name."""

import copy
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import anyio
import torch

from resilience import RunFinished
from resilience._membership import JobService, MemberOwner, MemberRecord, MemberRecorder, Session, new_id
from transport import BackendUnavailable, Closed, TransportError
from transport._channel import Sending
from transport._runtime import current, recording, within
from transport._runtime.recorder import FAILED

from ..._member import Joining
from . import protocol
from .traffic import OutboxStatistics

log = logging.getLogger("rl_bridge")
_RETRY, _LONGEST_RETRY = 0.01, 1.0
_QUIET_SECONDS = 30.0  # without an inbox, before a call that waits for one says so in the log


class KeptItem(NamedTuple):
    """An item in the outbox's own memory."""

    tensors: dict[str, torch.Tensor]
    meta: bytes
    nbytes: int
    cost: int


class Delivering(Session):
    """Keeps each item until the inbox's owner has taken it, and sends again whatever a new connection lacks.

    `add` is called on the owner's thread, and the rest on the I/O thread.
    """

    def __init__(self, joining: Joining, name: str, group: str) -> None:
        super().__init__(joining.url, joining.settings.token, joining.settings.lease)
        self._joining, self._name, self._group, self._id = joining, name, group, new_id()
        self.peer = f"inbox {name!r}"
        self.recorder = MemberRecorder(MemberOwner(self._id, f"outbox of group {group!r}"), self.token)
        self.max_bytes = 0  # until an inbox has said
        self._lock = threading.Lock()
        self._kept: deque[KeptItem] = deque()
        self._cost = self._bytes = self._resent = 0
        # Counts of items, from the least advanced to the most. `_kept` starts at the first and ends at the last.
        self._settled = self._arrived = self._sent = self._added = 0
        self._most_sent = 0
        self._end: Sending | None = None
        self._visit: tuple[str, anyio.CancelScope] | None = None  # an inbox's id, and the work for it
        self._trouble = ""
        self._inbox_closed = self._leaving = False
        self.on_change = self._follow

    async def open(self) -> None:
        self._io = current()
        recording.start(self.recorder)
        await within(self._joining.timeout, super().open, lambda: f"cannot reach the job: {self.outage}")
        self.tasks.start(self._deliver)

    async def linger(self) -> None:
        try:
            await within(self._joining.linger, self.flush, self.lacking)
        except RunFinished:
            log.info("%s", self.lacking())

    async def aclose(self, cause: BaseException | None = None) -> None:
        self._leaving = True
        self.fail(Closed("this outbox is closed"))
        await super().aclose()
        with self._lock:
            self._kept.clear()
        await recording.stop(self.recorder, cause)

    def statistics(self) -> OutboxStatistics:
        name, group, pending = self._name, self._group, self._added - self._settled
        return OutboxStatistics(
            self._id, name, group, self._end is not None, self._added, self._bytes, pending, self._resent
        )

    def add(self, item: KeptItem) -> bool:
        """False if there is no room for it now."""
        with self._lock:
            self.check_usable()
            if self._cost + item.cost > self.max_bytes:
                return False
            self._kept.append(item)
            self._cost += item.cost
            self._bytes += item.nbytes
            self._added += 1
            if (end := self._end) and self._sent == self._added - 1:
                if end.offer(end.prepare(item.tensors, item.meta)):
                    self._sent += 1
                else:
                    self._io.soon(self.changed.notify)
            return True

    def check_usable(self) -> None:
        self.check()
        if self._finished:
            raise RunFinished(f"the trainer has finished its run, and has closed {self.peer}")

    @property
    def _finished(self) -> bool:
        return self._inbox_closed and self.roster.head is not None and self.roster.head.finished

    async def room(self, cost: int, deadline: float, timeout: float | None) -> None:
        """Wait until an item fits, or is known to be too large. `timeout` is what the deadline was set by."""
        with anyio.move_on_after(deadline - time.monotonic()):
            return await self._until(lambda: self._cost + cost <= self.max_bytes or 0 < self.max_bytes < cost)
        raise TimeoutError(f"{self._obstacle()} (timeout={timeout:g} s)")

    async def flush(self) -> None:
        target = self._added
        while self._arrived < target:
            if end := self._end:
                end.urge()
            seen = self._end, self._sent
            await self._until(lambda: self._arrived >= target or (self._end, self._sent) != seen)  # noqa: B023

    async def _until(self, condition: Callable[[], object]) -> None:
        warn_at = time.monotonic() + _QUIET_SECONDS
        while not condition():
            self.check_usable()
            if time.monotonic() >= warn_at:
                warn_at = math.inf
                if not self._end:
                    log.warning("group %r still waits: %s", self._group, self._obstacle())
            await self.changed.wait(warn_at - time.monotonic())

    def _obstacle(self) -> str:
        if self._end:
            return f"{self.peer} is not taking items as fast as they come"
        if protocol.find(self.roster, self._name):
            return self._trouble or f"{self.peer} has not let this outbox in yet"
        names = [inbox.team for inbox in protocol.inboxes(self.roster)]
        return (
            f"the job has no {self.peer}{f', only {names}' if names else ''}" if self.store else self.outage
        )

    def lacking(self) -> str:
        count = self._added - self._arrived
        return f"{count} items of group {self._group!r} have not arrived: {self._obstacle()}"

    def _follow(self) -> None:
        """Leave an inbox once another has its name. A record that is merely gone may be the store's fault."""
        if self._visit and (inbox := protocol.find(self.roster, self._name)) and inbox.id != self._visit[0]:
            self._visit[1].cancel()

    async def _deliver(self) -> None:
        delay = _RETRY
        while True:
            inbox = await self.changed.until(lambda: protocol.find(self.roster, self._name))
            started = time.monotonic()
            with anyio.CancelScope() as scope:
                self._visit = inbox.id, scope
                try:
                    await self._connect(inbox)
                except TransportError as error:
                    if type(error) is BackendUnavailable:  # the rest may pass, a lack of descriptors too
                        raise
                    if self._trouble != str(error):
                        log.info("group %r: %s", self._group, error)
                        self.recorder.note(
                            "connect", FAILED, str(error), peer=self.peer, error=type(error).__name__
                        )
                    self._trouble = str(error)
                lasted = time.monotonic() - started
                delay = _RETRY if lasted > _LONGEST_RETRY else min(2 * delay, _LONGEST_RETRY)
                await anyio.sleep(delay)

    async def _connect(self, inbox: MemberRecord) -> None:
        link = await self.link(inbox, JobService.INBOX, self._joining.settings, sending=True)
        try:
            link.control.post(protocol.OutboxHello(inbox.id, self._id, self._group, self._settled))
            welcome = await link.control.receive(protocol.welcomes)
            if not self._settled <= welcome.settled <= welcome.received <= self._added:
                raise link.control.violation("it counts items that this outbox does not have")
        except BaseException:
            await link.aclose()
            raise
        end = await Sending.open(link, self.recorder)
        try:
            self.recorder.note("connect", peer=self.peer, backend=link.name)
            await self._send(end, welcome)
        finally:
            with self._lock:
                self._end, self._most_sent = None, max(self._most_sent, self._sent)
            await end.aclose(clean=self._leaving)
            # An inbox that closes has seen fit to drop what waits in it. One that is lost has not.
            self._inbox_closed = end.peer_closed
            if not end.peer_closed:
                self._arrived = self._settled
            self.changed.notify()

    async def _send(self, end: Sending, welcome: protocol.Welcome) -> None:
        def hear() -> None:
            with self._lock:
                while self._settled < min(max(end.settled, welcome.settled), self._added):
                    self._cost -= self._kept.popleft().cost
                    self._settled += 1
                self._arrived = max(welcome.received + end.acknowledged, self._settled)
            self.changed.notify()

        with self._lock:
            self._end, self._sent, self.max_bytes = end, welcome.received, welcome.max_bytes
        self._resent += max(0, self._most_sent - welcome.received)
        self._inbox_closed, self._trouble, end.on_news = False, "", hear
        hear()
        while True:
            await self.changed.until(lambda: end.error or self._sent < self._added)
            if end.error:
                raise copy.copy(end.error)
            with self._lock:  # `add` may have been in the middle of sending this one
                item = self._kept[self._sent - self._settled] if self._sent < self._added else None
            if item:
                await end.send_in_turn(end.prepare(item.tensors, item.meta))
                with self._lock:
                    self._sent += 1
                self.changed.notify()
            del item
