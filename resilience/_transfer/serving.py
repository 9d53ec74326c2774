"""A holder's side of its links. Every reader has its own, so none waits for another."""

import math
import time
import weakref
from collections.abc import Sequence

import anyio
import torch

from transport._link import Connection, Link, Service, Settings
from transport._runtime import current
from transport._runtime.recorder import FAILED, Event, Operation
from transport.backends import Payload

from .._agreement import Failure, Fault
from .._layout import Piece
from .._membership import Membership, Stamp
from . import protocol
from .changes import DeltaPolicy
from .protocol import Refused
from .relay import Chain, Stop
from .snapshot_refs import Delta, Holder, Lendable, Loan, Wanted

_DELTA_BATCH = 16 << 20  # bytes of weights, so that the reader patches one batch while the next is scanned
_DELTA_HEADER = 16


class Serving:
    def __init__(self, membership: Membership, settings: Settings, holder: Holder) -> None:
        self.membership, self.settings, self.holder = membership, settings, holder
        self.min_rate: float | None = None
        self.deltas = DeltaPolicy(True)  # a relay passes on those that it got
        self.chains: weakref.WeakKeyDictionary[Lendable, Chain] = weakref.WeakKeyDictionary()
        self.readers: set[ReadServer] = set()
        self.bytes_sent = 0
        membership.server.handlers[Service.SOURCE] = self._serve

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
    def __init__(self, serving: Serving, link: Link) -> None:
        self.link, self.member = link, ""
        self.rate: float | None = None  # of its last streamed read, in bytes a second
        self.wants_deltas = False
        self._serving = serving
        self._pieces: list[Piece] = []
        self._wanted: Wanted | None = None
        self._shared: set[int] = set()
        self._loans: list[Loan] = []
        self._seconds: float | None = None
        self._overdue = 0.0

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
                    gone = protocol.Refusal(Failure(Fault.GONE, "it no longer holds that layout"))
                    control.post(protocol.Description(layout.encoded) if layout else gone)
                case protocol.Release(confirm):
                    self._end_loans(clean=True)
                    if confirm:
                        control.post(protocol.Good())
                case protocol.Read() as read:
                    try:
                        await self._read(read)
                    except Refused as refusal:
                        control.post(protocol.Refusal(refusal.failure))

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
        wanted = self._checked(found, read)
        loan = found.lend(Loan(self.link.interrupt, self._seconds))
        self._loans.append(loan)
        if read.mappable and serving.deltas.mode is not True and (mapped := await self._share(found, loan)):
            with self._recorded(read, len(wanted.pieces)) as event:
                self._count(found, wanted.nbytes, event)
                return control.post(mapped)
        if read.only == []:
            return control.post(protocol.Batch(0))
        self._loans.remove(loan)
        self.wants_deltas = read.offer is not None or read.chain is not None or self.wants_deltas
        self.wants_deltas &= serving.deltas.pays(read.rate)
        base = (
            read.base
            if read.base and serving.deltas.pays(read.rate) and found.has_deltas(read.base)
            else None
        )
        try:
            if referral := self._refer(found, read, wanted, base):
                return control.post(referral)
            indices = range(len(wanted.pieces)) if read.only is None else read.only
            batch = max(read.batch, _DELTA_BATCH if base else 0)
            with self._recorded(read, len(indices)) as event:
                await self._stream(found, wanted, indices, base, batch, event)
        finally:
            loan.end(clean=True)

    def _recorded(self, read: protocol.Read, pieces: int) -> Operation:
        run, version = read.stamp.run, read.stamp.version
        return self._serving.membership.recorder.operation(
            "send", peer=self.member[:64], backend=self.link.name, run=run, version=version, tensors=pieces
        )

    def _checked(self, found: Lendable, read: protocol.Read) -> Wanted:
        try:
            if self._wanted is None or self._wanted.layout_digest != found.layout.digest:
                self._wanted = Wanted(self._pieces, found.layout)
            if read.only and max(read.only) >= len(self._pieces):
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

    def _refer(
        self, found: Lendable, read: protocol.Read, wanted: Wanted, base: Stamp | None
    ) -> protocol.Referral | None:
        membership = self._serving.membership
        members = membership.roster.members
        if read.chain is None or self.member not in members or not self.link.backend.background:
            return None
        stop = Stop(members[self.member], read.offer, wanted, base)
        return self._serving.chains.setdefault(found, Chain()).join(stop, read.chain, membership.me, members)

    async def _stream(
        self,
        found: Lendable,
        wanted: Wanted,
        indices: Sequence[int],
        base: Stamp | None,
        batch: int,
        event: Event,
    ) -> None:
        control, serving = self.link.control, self._serving
        started, sent, at = time.monotonic(), 0, 0
        due = (
            sum(wanted.sizes[index] for index in indices) / serving.min_rate if serving.min_rate else math.inf
        )
        with anyio.move_on_after(due + control.lease - self._overdue) as patience:
            while at < len(indices):
                end, nbytes = at + 1, wanted.sizes[indices[at]]
                while end < len(indices) and (nbytes := nbytes + wanted.sizes[indices[end]]) <= batch:
                    end += 1
                end = at + await found.available(wanted, indices[at:end])
                nbytes = await self._send(found, wanted, indices[at:end], base)
                self._count(found, nbytes, event)
                sent, at = sent + nbytes, end
            if not isinstance(await control.receive(protocol.requests), protocol.Received):
                raise control.violation("it did not acknowledge a read")
        if patience.cancelled_caught:
            self.link.interrupt()
            reason = f"stayed slower than min_rate={serving.min_rate:g} bytes a second"
            serving.membership.recorder.end(event, TimeoutError(reason), FAILED)
            serving.membership.tasks.start(serving.membership.expel, [self.member], reason)
            return
        self._seconds = seconds = time.monotonic() - started
        self.rate, self._overdue = sent / seconds, max(0.0, self._overdue + seconds - due)

    async def _send(self, found: Lendable, wanted: Wanted, indices: Sequence[int], base: Stamp | None) -> int:
        """Send one batch, and return its size on the wire."""
        engine, link = current(), self.link

        def send() -> int | Refused:
            try:
                parcels = found.pack(wanted, indices, base)
            except Refused as refusal:
                return refusal  # raising it here would end the link
            deltas = {index: p for index, p in zip(indices, parcels, strict=True) if isinstance(p, Delta)}
            tensors = [parcel for parcel in parcels if not isinstance(parcel, Delta)]
            if blobs := bytearray().join(delta.blob for delta in deltas.values()):
                tensors.append(torch.frombuffer(blobs, dtype=torch.uint8))
            header = protocol.Batch(len(indices), {i: (len(d.blob), d.checksum) for i, d in deltas.items()})
            engine.soon(link.control.post, header)
            payload = Payload(tensors)
            if payload.nbytes:
                link.backend.send(payload)
            return payload.nbytes + _DELTA_HEADER * len(deltas)

        result = await link.run(send)
        if isinstance(result, Refused):
            raise result
        return result

    def _count(self, found: Lendable, nbytes: int, event: Event) -> None:
        event.bytes += nbytes
        found.sent.nbytes += nbytes
        self._serving.bytes_sent += nbytes
