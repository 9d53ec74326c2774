"""Sending and receiving, built from one-sided reads.

The sender offers ranges of a registered buffer, the receiver reads them and says so, and the sender confirms.
A snapshot is read in place, straight into staging. Tensors that lie in no `Buffer` pass through slots.
"""

import abc
import contextlib
import socket
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Annotated

import msgspec
import torch

from .._runtime import CPU, BackendUnavailable, Buffer, PeerLost, ProtocolError, fault_point, msgpack
from ._base import Backend, Setup
from ._payload import Payload
from ._ranges import Ranges, Run, Table, checked, paired, span

_SLOT = 4 << 20
_SLOTS = 4  # so that the sender packs while the receiver reads
_MAX_OFFER = 256 << 20
_KEPT_READS, _KEPT_RANGES = 512, 1 << 19
_READ, _VALID = b"r", b"v"
_Size = Annotated[int, msgspec.Meta(gt=0, le=1 << 50)]


class _Region(msgspec.Struct, array_like=True):
    handle: bytes
    nbytes: _Size


class _Offer(msgspec.Struct, tag=True, array_like=True):
    """The next `nbytes` of the payload lie in these ranges of that buffer."""

    nbytes: _Size
    buffer: int
    rows: bytes
    region: _Region | None  # None if this link has had it
    alive: list[int]  # every buffer that this link has had and that still exists


class _Failure(msgspec.Struct, tag=True, array_like=True):
    reason: str


_offers: msgspec.msgpack.Decoder[_Offer | _Failure] = msgspec.msgpack.Decoder(_Offer | _Failure)


class OneSidedBackend(Backend):
    """A backend whose receiving end reads the sender's memory. It needs only `register` and `read`.

    A subclass that overrides `open`, `abort` or `close` calls this class's too.
    """

    readable: torch.device = CPU
    """The GPU, if any, whose memory it can register and read into. Other GPUs' bytes go through the host."""
    short_range: int = 0
    """Ranges that are shorter than this on average are cheaper to pack than to read one by one."""
    _side: socket.socket | None = None

    @abc.abstractmethod
    def register(self, buffer: Buffer) -> bytes:
        """On the sending end, once for each buffer: a handle with which the peer can read it.

        Keep no reference to the buffer, and undo the registration when it is collected.
        """

    @abc.abstractmethod
    def read(self, handle: bytes, ranges: Ranges, into: Buffer) -> None:
        """On the receiving end: copy ranges of the peer's buffer into one of ours.

        The bytes count only if the sender then confirms that it outlived the read. After `abort`, raise soon:
        a read that cannot be cancelled may go on, if you keep `into` alive, since nobody uses that again.
        """

    def forget(self, handle: bytes) -> None:
        """On the receiving end: the peer's buffer is gone."""

    def open(self, setup: Setup) -> None:
        self._offered: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._regions: dict[int, _Region] = {}
        self._reads: OrderedDict[Hashable, Ranges] = OrderedDict()
        self._slots: Buffer | None = None
        self._side = sock = setup.stream()
        self._say, self._heard = sock.sendall, sock.makefile("rb")

    def send(self, payload: Payload) -> None:
        buffer, table = payload.buffer, payload.ranges
        unread = 1
        if (
            buffer is not None
            and table is not None
            and self._reaches(buffer)
            and (table[:, 3].sum() - 1) * self.short_range <= payload.nbytes
        ):
            self._offer(buffer, table, payload.nbytes)
        else:
            slots, unread = self._room(min(payload.nbytes, _SLOTS * _SLOT)), 0
            for turn, chunk in enumerate(payload.chunks(_SLOT)):
                if unread == _SLOTS:
                    self._expect(_READ)
                    unread -= 1
                offset = turn % _SLOTS * _SLOT
                chunk.pack(slots.tensor[offset : offset + _SLOT])
                self._offer(slots, span(offset, chunk.nbytes), chunk.nbytes)
                unread += 1
        self._expect(_READ * unread)
        self._say(_VALID)

    def recv(self, payload: Payload) -> None:
        buffer = payload.buffer if payload.buffer and self._reaches(payload.buffer) else None
        at, touched = 0, False
        try:
            while at < payload.nbytes:
                offer, table = self._next_offer(payload.nbytes - at)
                if buffer is not None and payload.ranges is not None:
                    touched = True
                    self._read_in_place(offer, table, at, buffer, payload.ranges)
                else:
                    self._read_through_slot(offer, table, at, payload)
                at += offer.nbytes
                self._say(_READ)
            # A read can succeed after its source has died or has reused the memory.
            self._expect(_VALID)
        except BaseException:
            if buffer is not None and touched:
                buffer.abandoned = True
            raise

    def abort(self) -> None:
        if self._side:
            with contextlib.suppress(OSError):
                self._side.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._side:
            self._heard.close()
            self._side.close()
            self._slots = None
            self._reads.clear()

    def _reaches(self, buffer: Buffer) -> bool:
        return buffer.tensor.device in (CPU, self.readable)

    def _room(self, nbytes: int) -> Buffer:
        """The slots. They start small, since RDMA pins them and most links carry only deltas through them."""
        if self._slots is None or self._slots.tensor.nbytes < nbytes:
            self._slots = Buffer(1 << max(16, (nbytes - 1).bit_length()), self.readable, pinned=True)
        return self._slots

    def _offer(self, buffer: Buffer, table: Table, nbytes: int) -> None:
        region = None
        if buffer not in self._offered:
            try:
                region = _Region(self.register(buffer), buffer.tensor.nbytes)
            except Exception as error:
                reason = (
                    f"{buffer.tensor.nbytes} bytes on {buffer.tensor.device} cannot be registered: {error}"
                )
                with contextlib.suppress(OSError):
                    self._post(_Failure(reason))
                    self._heard.read()  # until it hangs up, or the loss of the link could hide the reason
                raise BackendUnavailable(reason) from error
            self._offered.add(buffer)
        offer = _Offer(nbytes, buffer.id, table.tobytes(), region, [known.id for known in self._offered])
        fault_point("one_sided.offer", offer)
        self._post(offer)

    def _next_offer(self, most: int) -> tuple[_Offer, Table]:
        if (size := int.from_bytes(self._hear(4))) > _MAX_OFFER:
            raise ProtocolError(f"it sent a list of ranges of {size} bytes; the limit is {_MAX_OFFER}")
        offer = msgpack.from_peer(_offers, self._hear(size))
        if isinstance(offer, _Failure):
            raise BackendUnavailable(f"on the peer, {offer.reason}")
        if offer.region:
            self._regions[offer.buffer] = offer.region
        for gone in self._regions.keys() - offer.alive:
            self.forget(self._regions.pop(gone).handle)
            self._reads.clear()
        if offer.buffer not in self._regions:
            raise ProtocolError("it offered a stale handle: that buffer is not registered, or no longer")
        if offer.nbytes > most or (offer.nbytes < most and offer.nbytes != _SLOT):
            raise ProtocolError(f"it offered {offer.nbytes} bytes, where {most} were expected")
        return offer, checked(offer.rows, offer.nbytes, self._regions[offer.buffer].nbytes)

    def _read_in_place(self, offer: _Offer, table: Table, at: int, into: Buffer, places: Table) -> None:
        key = (offer.buffer, offer.rows, at, into.id, places.tobytes())
        ranges = self._reads.get(key) or paired(Run(table, at), Run(places), at, at + offer.nbytes)
        self._read(offer, key, ranges, into)

    def _read_through_slot(self, offer: _Offer, table: Table, at: int, payload: Payload) -> None:
        slot, source = self._room(min(payload.nbytes, _SLOT)), None
        for chunk in payload.chunks(_SLOT)[at // _SLOT : -(-(at + offer.nbytes) // _SLOT)]:
            start = chunk.offset - at
            key = (offer.buffer, offer.rows, start, slot.id)
            if not (ranges := self._reads.get(key)):
                source = source or Run(table)
                ranges = paired(source, Run(span(0, chunk.nbytes), start), start, start + chunk.nbytes)
            self._read(offer, key, ranges, slot)
            chunk.unpack(slot.tensor)

    def _read(self, offer: _Offer, key: Hashable, ranges: Ranges, into: Buffer) -> None:
        if key not in self._reads:
            while len(self._reads) >= _KEPT_READS or sum(map(len, self._reads.values())) > _KEPT_RANGES:
                self._reads.popitem(last=False)
            self._reads[key] = ranges
        self._reads.move_to_end(key)
        fault_point("one_sided.before_read", ranges)
        self.read(self._regions[offer.buffer].handle, ranges, into)
        fault_point("one_sided.after_read", ranges)

    def _post(self, message: _Offer | _Failure) -> None:
        body = msgspec.msgpack.encode(message)
        self._say(len(body).to_bytes(4) + body)

    def _hear(self, count: int) -> bytes:
        if len(data := self._heard.read(count)) < count:
            raise PeerLost("its connection closed")
        return data

    def _expect(self, words: bytes) -> None:
        if (heard := self._hear(len(words))) != words:
            raise ProtocolError(f"the two ends are out of step: expected {words!r} and heard {heard!r}")
