"""An inbox on the I/O thread: a channel from each outbox, and the news of what has been taken."""

import logging
from dataclasses import dataclass

import msgspec

from resilience._membership import JobService, MemberOwner, MemberRecorder
from transport import Closed, EndOfStream, PeerLost, TransportError
from transport._channel import MAX_MESSAGE_BYTES, Receiving, RecvRequest
from transport._link import Connection, Link, Settings
from transport._runtime import CPU, IoThread, Signal, current, recording, within

from . import protocol
from .claim import NameClaim
from .queues import Origin, Queues
from .traffic import InboxStatistics, open_inboxes

log = logging.getLogger("rl_bridge")
_BATCH_SECONDS = 0.01  # for which news of what was taken is held, unless an outbox may be short of room


@dataclass(frozen=True)
class InboxOptions:
    """An inbox's checked arguments."""

    url: str
    name: str
    settings: Settings
    max_bytes: int
    address: str | None
    join_timeout: float | None


class Collecting:
    """Fills the queues in the background. The owner empties them on its own thread, and calls `settled`."""

    io: IoThread

    def __init__(self, options: InboxOptions) -> None:
        self._options, settings = options, options.settings
        self.claim = claim = NameClaim(
            options.url, settings.token, settings.lease, options.name, options.address
        )
        self.queues = Queues()
        self.recorder = MemberRecorder(MemberOwner(claim.me.id, claim.me.label), settings.token)
        self._links: dict[str, Link] = {}  # by outbox id
        self._ends: dict[Origin, Receiving] = {}
        self._arrived, self._taken = Signal(), Signal()
        self._reporting = self._urgent = self._clean = False
        claim.on_change = self._arrived.notify
        claim.server.handlers[JobService.INBOX] = self._serve
        claim.topics.update({protocol.STATUS: self._status, "trace": self._trace})

    async def open(self) -> None:
        claim, self.io = self.claim, current()
        recording.start(self.recorder)
        await within(
            self._options.join_timeout,
            claim.open,
            lambda: f"cannot open {claim.me.label}: {claim.obstacle or claim.outage}",
        )
        claim.tasks.start(self._report)
        open_inboxes[claim.me.id] = self.statistics

    async def linger(self) -> None:
        pass

    async def aclose(self, cause: BaseException | None) -> None:
        open_inboxes.pop(self.claim.me.id, None)
        self._clean = cause is None
        self.queues.close()
        await self.claim.aclose()
        self.claim.fail(Closed("this inbox is closed"))
        self.queues.clear()
        await recording.stop(self.recorder, cause)

    def statistics(self) -> InboxStatistics:
        return InboxStatistics(self._options.name, self.queues.traffic())

    async def wait(self, seconds: float) -> None:
        """Until there may be an item to take."""
        if not (self.queues or self.claim.error):
            await self._arrived.wait(seconds)

    def settled(self, origin: Origin) -> None:
        """From the thread that has taken an item."""
        urgent = origin.unreported >= self._options.max_bytes // 4
        if not self._reporting or (urgent and not self._urgent):
            self._reporting, self._urgent = True, urgent
            self.io.soon(self._taken.notify)

    async def _report(self) -> None:
        while True:
            await self._taken.until(lambda: self._reporting)
            if not self._urgent:
                await self._taken.wait(_BATCH_SECONDS)
            self._reporting = self._urgent = False
            for origin in self.queues.report():
                if end := self._ends.get(origin):
                    end.settle(origin.settled)
            self.claim.changed.notify()

    async def _serve(self, control: Connection) -> None:
        link = await Link.accept(control, self.claim.server, self._options.settings, sending=False)
        try:
            hello = await control.receive(protocol.hellos)
            control.peer = f"an outbox of group {hello.group!r}"
            if hello.inbox != self.claim.me.id or self.claim.error:
                raise PeerLost(f"{control.peer} has come for another inbox")
            await self._make_way(hello, control)
            self._links[hello.outbox] = link
            try:
                await self._collect(link, hello)
            finally:
                del self._links[hello.outbox]
                self.claim.changed.notify()
        finally:
            await link.aclose()

    async def _make_way(self, hello: protocol.OutboxHello, control: Connection) -> None:
        changed = self.claim.changed
        control.on_end(changed.notify)
        while not control.error:
            if old := self._links.get(hello.outbox):  # what had arrived on it counts, so it must end first
                old.control.fail(PeerLost(f"{control.peer} has connected again"))
            elif self.queues.known(hello.outbox) or self.queues.left_behind() <= self._options.max_bytes:
                return  # or outboxes that come and go would never be held back
            await changed.wait()
        control.check()

    async def _collect(self, link: Link, hello: protocol.OutboxHello) -> None:
        options, control = self._options, link.control
        origin, end, for_good = self.queues.connect(hello.outbox, hello.group, hello.settled), None, False
        try:
            control.post(protocol.Welcome(origin.received, origin.settled, options.max_bytes))
            most = max(MAX_MESSAGE_BYTES, options.max_bytes)
            self._ends[origin] = end = await Receiving.open(link, self.recorder, most, CPU)
            end.settle(origin.settled)
            self.recorder.note("connect", peer=control.peer, backend=link.name)
            while True:
                arrival = await end.recv(RecvRequest(None), None)
                match arrival.meta:
                    case [int(version), meta]:
                        self.queues.add(
                            origin, arrival.tensors, meta, version, arrival.form.nbytes, arrival.cost
                        )
                        self._arrived.notify()
                    case _:
                        raise control.violation("it sent an item without a version")
        except EndOfStream:
            for_good = True
        except TransportError as error:
            log.info("%s: %s", self.claim.me.label, error)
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
