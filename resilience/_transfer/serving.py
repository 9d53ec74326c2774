"""A holder's side of its links. Every reader has its own, so none waits for another."""

import time
import weakref

import anyio

from transport._link import Connection, Link, Settings
from transport._runtime import Tasks, current, in_thread
from transport._runtime.recorder import FAILED, Operation

from .._agreement import Failure, Fault
from .._layout import Piece
from .._membership import Cause, MemberEvent, Membership, Reason
from .._services import JobService
from . import protocol
from .delta_policy import DeltaChoice, DeltaPolicy
from .intake import blob_payload
from .pacing import LONG_ROUTE, BatchSize, ReaderClock, gil_is_busy
from .protocol import Refused, Spans
from .relay import Chain, Stop
from .snapshot_refs import Basis, Holder, Lendable, Loan
from .wanted import Wanted, in_order

_DELTA_HEADER = 16


class Serving:
    """Answers the readers of whatever a holder has."""

    def __init__(self, membership: Membership, settings: Settings, holder: Holder) -> None:
        self.membership, self.settings, self.holder = membership, settings, holder
        self.min_rate: float | None = None
        self.deltas = DeltaPolicy(True)  # a relay passes on those that it got
        self.chains: weakref.WeakKeyDictionary[Lendable, Chain] = weakref.WeakKeyDictionary()
        self.readers: set[ReadServer] = set()
        self.bytes_sent = 0
        membership.server.handlers[JobService.SOURCE] = self._serve

    async def _serve(self, control: Connection) -> None:
        reader = ReadServer(
            self, await Link.accept(control, self.membership.server, self.settings, sending=True)
        )
        self.readers.add(reader)
        try:
            await reader.run()
        finally:
            self.readers.remove(reader)
            await reader.aclose()


class ReadServer:
    """The holder's end of the link to one reader."""

    def __init__(self, serving: Serving, link: Link) -> None:
        self.link, self.member = link, ""
        self.rate: float | None = None  # of its last streamed read, in bytes a second
        self._serving = serving
        self._pieces: list[Piece] = []
        self._wanted: Wanted | None = None
        self._shared: set[int] = set()
        self._loans: list[Loan] = []
        self._seconds: float | None = None
        self._overdue = 0.0
        self._choice: DeltaChoice | None = None  # once it has streamed to a reader with staging
        self._batch = BatchSize(fast=link.backend.rdma or link.backend.device.type != "cpu")
        self._clock = ReaderClock(lambda: link.backend.background or serving.settings.attendance.wait(0))

    @property
    def wants_deltas(self) -> bool:
        return self._choice is not None and self._serving.deltas.pays(self._choice)

    @property
    def reserving(self) -> bool:
        """Whether it holds on to a version that it cannot read without this process."""
        return any(loan.lender and loan.interrupt for loan in self._loans)

    async def run(self) -> None:
        control, holder = self.link.control, self._serving.holder
        while True:
            match await control.receive(protocol.requests):
                case protocol.Hello(member):
                    self.member = member
                    control.peer = self._serving.membership.roster.label(member)
                case protocol.Describe(digest):
                    layout = holder.layout(digest)
                    gone = protocol.ReadRefusal(Failure(Fault.GONE, "it no longer holds that layout"))
                    control.post(protocol.Description(layout.encoded) if layout else gone)
                case protocol.Release(confirm):
                    self._end_loans(clean=True)
                    if confirm:
                        control.post(protocol.Good())
                case protocol.Read() as read:
                    try:
                        await self._read(read)
                    except Refused as refusal:
                        control.post(protocol.ReadRefusal(refusal.failure))

    async def aclose(self) -> None:
        self._end_loans(clean=False)
        await self.link.aclose()

    def _end_loans(self, *, clean: bool) -> None:
        if self.reserving:
            self._serving.membership.changed.notify()  # a publisher may be waiting to leave
        while self._loans:
            self._loans.pop().end(clean=clean)

    async def _read(self, read: protocol.Read) -> None:
        serving, control = self._serving, self.link.control
        if read.pieces is not None:
            self._pieces, self._wanted = read.pieces, None
        found = serving.holder.find(read)
        if isinstance(found, Failure):
            raise Refused(found)
        loan = found.lend(Loan(self.link.interrupt, self._seconds))
        self._loans.append(loan)
        wanted = await self._checked(found, read)
        if read.mappable and serving.deltas.mode is not True and (mapped := await self._share(found, loan)):
            with self._recorded(read, len(wanted.pieces)) as event:
                event.bytes = wanted.nbytes
                self._count(found, wanted.nbytes)
                return control.post(mapped)
        if read.only == []:
            return control.post(protocol.Batch(0))
        self._loans.remove(loan)
        try:
            basis = self._basis(found, read, wanted)
            if referral := await self._refer(found, read, wanted, basis):
                return control.post(referral)
            only = read.only or [(0, len(wanted.pieces))]
            with self._recorded(read, sum(stop - start for start, stop in only)) as event:
                await self._timed(found, wanted, read, only, basis, event)
        finally:
            loan.end(clean=True)

    def _recorded(self, read: protocol.Read, pieces: int) -> Operation[MemberEvent]:
        run, version = read.stamp.run, read.stamp.version
        return self._serving.membership.recorder.operation(
            "send", peer=self.member[:64], backend=self.link.name, run=run, version=version, tensors=pieces
        )

    async def _checked(self, found: Lendable, read: protocol.Read) -> Wanted:
        try:
            if self._wanted is None or self._wanted.layout.digest != found.layout.digest:
                self._wanted = await in_thread(lambda: Wanted(self._pieces, found.layout))
            if not in_order(read.only or [], 0, len(self._pieces)):
                raise ValueError("it asked for a piece that it had not named")
        except ValueError as error:
            raise self.link.control.violation(str(error)) from None
        return self._wanted

    async def _share(self, found: Lendable, loan: Loan) -> protocol.Mapped | None:
        buffer, backend, handle = found.buffer, self.link.backend, None
        if buffer is None:
            return None
        if (
            buffer.id not in self._shared
            and (handle := await self.link.run(lambda: backend.share(buffer))) is None
        ):
            return None
        if backend.durable_mappings:
            loan.interrupt = None
        buffers = [buffer.id, *self._serving.holder.buffers()]
        self._shared = {buffer.id} | (self._shared & set(buffers))
        return protocol.Mapped(buffer.id, handle, buffers)

    def _basis(self, found: Lendable, read: protocol.Read, wanted: Wanted) -> Basis | None:
        """What deltas start from, if this read gets them."""
        membership = self._serving.membership
        reader = membership.roster.members.get(self.member)
        if not read.window:
            local = reader is not None and reader.host == membership.me.host
            self._choice = self._serving.deltas.choice((wanted.digest, self.link.name, local))
        if read.base and self.wants_deltas and found.has_deltas(read.base):
            return Basis(read.base, read.on_gpu)
        return None

    async def _refer(
        self, found: Lendable, read: protocol.Read, wanted: Wanted, basis: Basis | None
    ) -> protocol.Referral | None:
        membership = self._serving.membership
        members = membership.roster.members
        if read.chain is None or self.member not in members or not self.link.backend.background:
            return None
        chain = self._serving.chains.setdefault(found, Chain())
        stop = Stop(members[self.member], read.offer, wanted, basis and basis.stamp)
        await chain.compare(stop, membership.me)
        return chain.join(stop, read.chain, membership.me, membership.roster.members)

    async def _timed(
        self,
        found: Lendable,
        wanted: Wanted,
        read: protocol.Read,
        only: Spans,
        basis: Basis | None,
        event: MemberEvent,
    ) -> None:
        """Stream a read and learn from how long it takes, or drop a reader that stays under `min_rate`."""
        serving, clock, timer, started = self._serving, self._clock, Tasks(), time.monotonic()
        clock.seconds, due = self._overdue, wanted.count(only) / serving.min_rate if serving.min_rate else 0.0
        with anyio.CancelScope() as patience:
            if serving.min_rate:
                timer.start(clock.run, due + self.link.control.lease, patience.cancel)
            try:
                await self._stream(found, wanted, read, only, basis, event)
            finally:
                clock.waiting = False
                timer.cancel()
        if patience.cancelled_caught:
            self.link.interrupt()
            reason = Reason(Cause.SLOW, f"stayed slower than min_rate={serving.min_rate:g} bytes a second")
            serving.membership.recorder.end(event, TimeoutError(reason.text), FAILED)
            serving.membership.tasks.start(serving.membership.expel, [self.member], reason)
            return
        self._seconds = seconds = time.monotonic() - started
        self.rate, self._overdue = event.bytes / seconds, max(0.0, clock.seconds - due)
        if basis is None:
            self._batch.timed(event.bytes, seconds, whole=True)
        if self._choice and read.only is None:
            self._choice.timed(seconds, deltas=basis is not None, saved=event.bytes < wanted.nbytes)

    async def _stream(
        self,
        found: Lendable,
        wanted: Wanted,
        read: protocol.Read,
        only: Spans,
        basis: Basis | None,
        event: MemberEvent,
    ) -> None:
        control, started = self.link.control, time.monotonic()
        busy = wanted.nbytes >= LONG_ROUTE and not read.window and (read.busy or gil_is_busy())
        for at, stop in only:
            while at < stop:
                relayed = bool(read.intake) or self._has_twin(wanted)
                size, grain = self._batch.choose(deltas=basis is not None, relayed=relayed, busy=busy)
                end = min(stop, max(at + 1, wanted.reach(at, min(size, read.window or size))))
                end = await found.available(wanted, at, end, basis)
                event.bytes += await self._send(found, wanted, at, end, basis, grain)
                at = end
                if basis is None:
                    self._batch.timed(event.bytes, time.monotonic() - started, whole=False)
        self._clock.waiting = True
        if not isinstance(await control.receive(protocol.requests), protocol.Received):
            raise control.violation("it did not acknowledge a read")

    def _has_twin(self, wanted: Wanted) -> bool:
        others = (reader._wanted for reader in self._serving.readers if reader is not self)
        return any(other and other.digest == wanted.digest for other in others)

    async def _send(
        self, found: Lendable, wanted: Wanted, start: int, stop: int, basis: Basis | None, grain: int
    ) -> int:
        """Send one batch, and return its size on the wire."""
        io, link = current(), self.link

        def send() -> int | Refused:
            try:
                payload, delta = found.pack(wanted, start, stop, basis, grain)
            except Refused as refusal:
                return refusal  # raising it here would end the link
            nbytes = payload.nbytes + (delta.patch.length + _DELTA_HEADER if delta else 0)
            io.soon(self._count, found, nbytes)  # now, since the reader may apply it before `send` returns
            io.soon(link.control.post, protocol.Batch(stop - start, grain, delta and delta.patch))
            self._clock.waiting = True
            for part in [payload, blob_payload(delta)] if delta else [payload]:
                part.grain = grain
                if part.nbytes:
                    link.backend.send(part)
            self._clock.waiting = False
            return nbytes

        result = await link.run(send)
        if isinstance(result, Refused):
            raise result
        return result

    def _count(self, found: Lendable, nbytes: int) -> None:
        found.sent.nbytes += nbytes
        self._serving.bytes_sent += nbytes
