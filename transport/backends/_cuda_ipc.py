"""CUDA IPC on one host: the receiver maps the sender's GPU memory and copies out of it.

Messages go through two slots, so that packing one overlaps unpacking the other. A shared buffer, such as a
snapshot, is read in place. Each end waits for its own copy and then tells the other: a stream that waited
on the peer's event instead could never be freed from a frozen peer.
"""

import functools
import secrets
import socket
from pathlib import Path

import msgspec
import torch

from .._runtime import BackendUnavailable, Buffer, Copies, msgpack
from .._runtime.cuda import driver, ipc, streams
from . import _gpu
from ._base import Backend, Setup
from ._payload import Payload

_SLOTS = 2
_NONCE = 16
_FILLED, _COPIED, _VALID = b"f", b"c", b"v"


class _Hello(msgspec.Struct):
    host: str
    chunk_mib: int


class _Export(msgspec.Struct):
    gpu: str
    handle: bytes
    nbytes: int


_hellos, _exports = msgspec.msgpack.Decoder(_Hello), msgspec.msgpack.Decoder(_Export)


class CudaIpc(Backend):
    """The receiver copies out of the sender's GPU memory, on one host."""

    rank = 50
    same_host = private = True

    def __init__(self) -> None:
        self._signals: _gpu.Signals | None = None
        self._slots: tuple[torch.Tensor, ...] = ()
        self._probed: torch.Tensor | None = None

    def open(self, setup: Setup) -> None:
        self._index, self.device = _gpu.own_gpu(setup)
        ours = _Hello(_host(), _gpu.chunk_mib(self._index))
        theirs = msgpack.from_peer(_hellos, setup.exchange(msgspec.msgpack.encode(ours)))
        if theirs.host != ours.host:
            raise BackendUnavailable("the peer is on another host")
        self._chunk = min(ours.chunk_mib, theirs.chunk_mib) << 20
        self._uuids = streams.uuids()
        self._probe(setup)
        self._signals = self._peer = _gpu.Signals(setup.stream())

    def _probe(self, setup: Setup) -> None:
        """Read random bytes through a mapping, while `auto` can still fall back."""
        if setup.sending:
            nonce, probe = _probe_of(self._index)
            setup.exchange(nonce + self._export(probe))
            setup.exchange()
            return
        offer, read = setup.exchange(), bytearray(_NONCE)
        try:
            # Kept for as long as the link, since closing a mapping waits for the whole GPU.
            self._probed = mapped = self.attach(offer[_NONCE:])
        except driver.CudaError as error:
            raise BackendUnavailable(
                f"the peer's GPU memory cannot be mapped ({error}); the two GPUs need peer access, "
                "and containers need --ipc=host and --pid=host"
            ) from error
        Copies([(torch.frombuffer(read, dtype=torch.uint8), mapped)]).run()
        if read != offer[:_NONCE]:
            raise BackendUnavailable("the peer's GPU memory reads wrongly through a mapping; check the IOMMU")
        setup.exchange()

    def send(self, payload: Payload) -> None:
        if size := self._larger_slots(payload):  # not before now: a link that only shares buffers needs none
            ring = ipc.Allocation(_SLOTS * size, self._index)
            export = self._export(ring)
            self._peer.say(len(export).to_bytes(2) + export)
            self._slots = ring.view().split(size)
        chunks = payload.chunks(self._chunk)
        for turn in range(len(chunks) + _SLOTS):
            if turn >= _SLOTS:
                self._peer.expect(_COPIED)
                self._peer.say(_VALID)
            if turn < len(chunks):
                chunks[turn].pack(self._slots[turn % _SLOTS])
                self._peer.say(_FILLED)

    def recv(self, payload: Payload) -> None:
        if size := self._larger_slots(payload):
            export = self._peer.hear(int.from_bytes(self._peer.hear(2)))
            self._slots = self.attach(export).split(size)
        chunks = payload.chunks(self._chunk)
        for turn in range(len(chunks) + _SLOTS):
            if turn >= _SLOTS:
                # A dead process's memory may hold anything, so a copy counts only if the peer outlived it.
                self._peer.expect(_VALID)
                chunks[turn - _SLOTS].done = True
            if turn < len(chunks):
                self._peer.expect(_FILLED)
                chunks[turn].unpack(self._slots[turn % _SLOTS])
                self._peer.say(_COPIED)

    def _larger_slots(self, payload: Payload) -> int | None:
        size = _gpu.slot_size(payload.nbytes, self._chunk)
        return None if self._slots and len(self._slots[0]) >= size else size

    def share(self, buffer: Buffer) -> bytes | None:
        # The probe has vouched for this GPU alone.
        if buffer.allocation is None or buffer.allocation.index != self._index:
            return None
        return self._export(buffer.allocation)

    def attach(self, handle: bytes) -> torch.Tensor:
        export, index = msgpack.from_peer(_exports, handle), self._index
        if export.gpu in self._uuids and not streams.reaches(index, self._uuids.index(export.gpu)):
            index = self._uuids.index(export.gpu)  # map it on its own GPU, and let torch copy across
        return ipc.attach(export.handle, export.nbytes, index)

    def abort(self) -> None:
        if self._signals:
            self._signals.abort()

    def close(self) -> None:
        self._slots, self._probed = (), None
        if self._signals:
            self._signals.close()

    def _export(self, allocation: ipc.Allocation) -> bytes:
        gpu = self._uuids[allocation.index]
        return msgspec.msgpack.encode(_Export(gpu, allocation.handle, allocation.nbytes))


@functools.cache
def _probe_of(index: int) -> tuple[bytes, ipc.Allocation]:
    """One for all links, and never freed, since memory must not be freed while a peer maps it."""
    nonce, probe = secrets.token_bytes(_NONCE), ipc.Allocation(_NONCE, index)
    Copies([(probe.view(), torch.frombuffer(bytearray(nonce), dtype=torch.uint8))]).run()
    return nonce, probe


def _host() -> str:
    """The same in every container of one machine, unlike its name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()
