"""An inbox on the I/O thread: a channel from each outbox, and the news of what has been taken."""

import logging

import msgspec

from resilience._membership import JobService, MemberOwner, MemberRecorder
from transport import Closed, EndOfStream, PeerLost, TransportError
from transport._channel import MAX_MESSAGE_BYTES, Receiving, RecvRequest
from transport._link import Connection, Link
from transport._runtime import CPU, Signal, current, recording, within

from ..._member import Core, Joining
from . import protocol
from .claim import NameClaim
from .queues import Item, Origin, Queues
from .traffic import InboxStatistics

log = logging.getLogger("rl_bridge")
_BATCH_SECONDS = 0.01  # for which news of what was taken is held, unless an outbox may be short of room


class Collecting(NameClaim, Core):
    """Fills the queues in the background. The owner empties them on its own thread, and calls `settled`."""

    def __init__(self, joining: Joining, name: str, max_bytes: int) -> None:
        super().__init__(joining, name)
        self._joining, self._max_bytes = joining, max_bytes
        self.queues = Queues()
        self.recorder = MemberRecorder(MemberOwner(self.me.id, self.me.label), self.token)
        self._links: dict[str, Link] = {}  # by outbox id
        self._ends: dict[Origin, Receiving] = {}
        self._arrived, self._taken = Signal(), Signal()
        self._reporting = self._urgent = self._clean = False
        self.on_change = self._arrived.notify
        self.server.handlers[JobService.INBOX] = self._serve
        self.topics.update({protocol.STATUS: self._status, "trace": self._trace})

    async def open(self) -> None:
        self._io = current()
        recording.start(self.recorder)
        await within(
            self._joining.timeout,
            super().open,
            lambda: f"cannot open {self.me.label}: {self.obstacle or self.outage}",
        )
        self.tasks.start(self._report)

    async def aclose(self, cause: BaseException | None = None) -> None:
        self._clean = cause is None
        self.queues.close()
        await super().aclose()
        self.fail(Closed("this inbox is closed"))
        self.queues.clear()
        await recording.stop(self.recorder, cause)

    def statistics(self) -> InboxStatistics:
        return InboxStatistics(self._name, self.queues.traffic())

    async def wait(self, seconds: float) -> None:
        """Until there may be an item to take."""
        if not (self.queues or self.error):
            await self._arrived.wait(seconds)

    def settled(self, origin: Origin) -> None:
        """From the thread that has taken an item."""
        urgent = origin.unreported >= self._max_bytes // 4
        if not self._reporting or (urgent and not self._urgent):
            self._reporting, self._urgent = True, urgent
            self._io.soon(self._taken.notify)

    async def _report(self) -> None:
        while True:
            await self._taken.until(lambda: self._reporting)
            if not self._urgent:
                await self._taken.wait(_BATCH_SECONDS)
            self._reporting = self._urgent = False
            for origin in self.queues.report():
                if end := self._ends.get(origin):
                    end.settle(origin.settled)
            self.changed.notify()

    async def _serve(self, control: Connection) -> None:
        link = await Link.accept(control, self.server, self._joining.settings, sending=False)
        try:
            hello = await control.receive(protocol.hellos)
            control.peer = f"an outbox of group {hello.group!r}"
            if hello.inbox != self.me.id or self.error:
                raise PeerLost(f"{control.peer} has come for another inbox")
            await self._make_way(hello, control)
            self._links[hello.outbox] = link
            try:
                await self._collect(link, hello)
            finally:
                del self._links[hello.outbox]
                self.changed.notify()
        finally:
            await link.aclose()

    async def _make_way(self, hello: protocol.OutboxHello, control: Connection) -> None:
        control.on_end(self.changed.notify)
        while not control.error:
            if old := self._links.get(hello.outbox):  # what had arrived on it counts, so it must end first
                old.control.fail(PeerLost(f"{control.peer} has connected again"))
            elif self.queues.known(hello.outbox) or self.queues.left_behind() <= self._max_bytes:
                return  # or outboxes that come and go would never be held back
            await self.changed.wait()
        control.check()

    async def _collect(self, link: Link, hello: protocol.OutboxHello) -> None:
        control = link.control
        origin, end, for_good = self.queues.connect(hello.outbox, hello.group, hello.settled), None, False
        try:
            control.post(protocol.Welcome(origin.received, origin.settled, self._max_bytes))
            largest = max(MAX_MESSAGE_BYTES, self._max_bytes)
            self._ends[origin] = end = await Receiving.open(link, self.recorder, largest, CPU)
            end.settle(origin.settled)
            self.recorder.note("connect", peer=control.peer, backend=link.name)
            while True:
                arrival = await end.recv(RecvRequest(None), None)
                match arrival.meta:
                    case [int(version), meta]:
                        item = Item(arrival.tensors, meta, origin.group, version, origin.id, origin.received)
                        self.queues.add(origin, item, arrival.form.nbytes, arrival.cost)
                        self._arrived.notify()
                    case _:
                        raise control.violation("it sent an item without a version")
        except EndOfStream:
            for_good = True
        except TransportError as error:
            log.info("%s: %s", self.me.label, error)
        finally:
            self.queues.disconnect(origin, for_good=for_good)
            if end:
                del self._ends[origin]
                end.settle(origin.settled)
                await end.aclose(clean=self._clean)

    async def _status(self, _: bytes) -> bytes:
        return msgspec.msgpack.encode(self.statistics())

    async def _trace(self, _: bytes) -> bytes:
        return self.recorder.dump()
