"""UCX, through ucxx: RDMA, shared memory or TCP, for host and CUDA memory.

A chunk travels as one message for each of the sender's contiguous ranges, or as one packed message. The receiver
looks at their lengths, and takes them in place if each falls within one of its own ranges.
"""

import atexit
import contextlib
import os
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import msgspec
import torch

from ..._runtime import CPU, BackendUnavailable, Buffer, PeerLost, ProtocolError, msgpack
from ..._runtime.cuda import streams
from .. import _gpu, _rdma
from .._base import Backend, Setup
from .._payload import Chunk, Payload
from . import library
from .context import context_for, devices_near
from .endpoints import Range
from .worker import UcxWorker

_COPIED_CHUNK = 4 << 20  # stays in the cache, where the processor moves the bytes
_RDMA_CHUNK = 32 << 20
_WINDOW = 4  # chunks in flight, so that packing one overlaps sending the others
_SMALL = 128 << 10  # a message costs about as much as copying this


class _Terms(msgspec.Struct):
    chunk: int
    segments: dict[str, str]


_terms = msgspec.msgpack.Decoder(_Terms)


class Ucx(Backend):
    """Messages through UCX."""

    rank = 20

    def __init__(self) -> None:
        self._side: socket.socket | None = None
        self._worker: UcxWorker | None = None
        self._busy = threading.Lock()  # only the interpreter's exit contends for it
        self._pid = os.getpid()
        self._aborted = False
        self._slots: dict[int, Buffer] = {}
        self._gpu: int | None = None

    def open(self, setup: Setup) -> None:
        if not setup.named:
            library.check_rdma_is_likely(setup.local_host)
        library.check_installed()
        users = library.user_settings()
        self.device, self._gpu = setup.device, streams.gpu(setup.device)
        if self._gpu is not None:
            chunk = (_gpu.chunk_mib(self._gpu) << 20) // 2  # it has twice the slots of the other GPU backends
        else:
            chunk = _RDMA_CHUNK if _rdma.active_rdma_ports() else _COPIED_CHUNK
        ours = _Terms(chunk, library.segment_sizes(users))
        theirs = msgpack.from_peer(_terms, setup.exchange(msgspec.msgpack.encode(ours)))
        options = library.options(users, theirs.segments, setup.local_host)
        if self._gpu is not None and "NET_DEVICES" not in options and "UCX_NET_DEVICES" not in users:
            near = devices_near(streams.sysfs_path(self._gpu), setup.local_host)
            options |= {"NET_DEVICES": near} if near else {}
        self._chunk = min(ours.chunk, theirs.chunk)
        ucx = library.load()
        self._side = setup.stream()
        atexit.register(self._at_exit)
        with self._busy, self._on_device():
            try:
                context = context_for(ucx, options, users, self.device)
                self._worker = UcxWorker(ucx, context, self._side, setup)
            except ucx.UCXError as error:
                raise BackendUnavailable(
                    f"UCX does not start ({error}); check its settings: {users}"
                ) from None
            if not setup.named:
                library.check_rdma(context.info)
                self.rdma = True
            self._reach = self.device if context.cuda else CPU  # what UCX can address besides the host
            if setup.sending:
                self._worker.connect()
            else:
                self._worker.accept()

    def send(self, payload: Payload) -> None:
        with self._transfer() as worker:
            ends: deque[int] = deque()
            for index, chunk in enumerate(payload.chunks(max(self._chunk, payload.grain))):
                if len(ends) == _WINDOW:
                    worker.finish(ends.popleft())
                ranges = self._ranges(chunk)
                if not ranges or len(ranges) > 1 + chunk.nbytes // _SMALL:
                    chunk.pack(slot := self._slot(index, chunk))
                    ranges = [_bytes(slot)[: chunk.nbytes]]
                for memory in ranges:
                    worker.send(memory)
                ends.append(worker.posted)

    def recv(self, payload: Payload) -> None:
        with self._transfer() as worker:
            flying: deque[tuple[Chunk, torch.Tensor | None, int]] = deque()

            def land() -> None:
                chunk, slot, end = flying.popleft()
                worker.finish(end)
                if slot is not None:
                    chunk.unpack(slot)
                chunk.done = True

            for index, chunk in enumerate(payload.chunks(max(self._chunk, payload.grain))):
                while len(flying) == _WINDOW or (flying and not worker.offered(worker.posted)):
                    land()
                lengths, slot = _lengths(worker, chunk), None
                if (targets := _cut(self._ranges(chunk), lengths)) is None:
                    slot = self._slot(index, chunk)
                    targets = _cut([_bytes(slot)], lengths) or []
                for memory in targets:
                    worker.recv(memory)
                flying.append((chunk, slot, worker.posted))
            while flying:
                land()

    def abort(self) -> None:
        self._aborted = True
        if self._side:
            with contextlib.suppress(OSError):
                self._side.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        atexit.unregister(self._at_exit)
        with self._busy:
            self._stop()
            if self._side:
                self._side.close()

    def _at_exit(self) -> None:
        """No thread may be inside UCX while the interpreter and the libraries are torn down."""
        if self._pid == os.getpid():
            self.abort()
            with self._busy:
                self._stop()

    def _stop(self) -> None:
        self.abort()
        if worker := self._worker:
            self._worker = None
            with self._on_device():
                worker.close()
        self._slots.clear()

    @contextlib.contextmanager
    def _transfer(self) -> Iterator[UcxWorker]:
        with self._busy:
            if self._aborted or not self._worker:
                raise PeerLost("its connection closed")
            try:
                with self._on_device():
                    yield self._worker
                    self._worker.settle()
            except BaseException:
                self._stop()
                raise

    def _on_device(self) -> contextlib.AbstractContextManager[None]:
        """UCX uses the thread's current CUDA context and capture mode."""
        return contextlib.nullcontext() if self._gpu is None else streams.on(self._gpu)

    def _ranges(self, chunk: Chunk) -> Sequence[Range]:
        """The chunk's own memory, or nothing if it must be packed."""
        if views := chunk.host_views():
            return views
        flat = chunk.flat()
        return [_bytes(flat)] if flat is not None and flat.device == self._reach else []

    def _slot(self, index: int, chunk: Chunk) -> torch.Tensor:
        slot = self._slots.get(index % _WINDOW)
        if slot is None or len(slot.tensor) < chunk.nbytes:
            size = _gpu.slot_size(chunk.nbytes, max(self._chunk, chunk.nbytes))
            slot = self._slots[index % _WINDOW] = Buffer(size, self._reach, pinned=self._gpu is not None)
        return slot.tensor


def _bytes(tensor: torch.Tensor) -> Range:
    return tensor.numpy().data if tensor.is_cpu else tensor


def _lengths(worker: UcxWorker, chunk: Chunk) -> list[int]:
    """The lengths of the messages that carry a chunk."""
    lengths: list[int] = []
    left = chunk.nbytes
    while left:
        lengths.append(worker.length(worker.posted + len(lengths)))
        if not 0 < lengths[-1] <= left:
            raise ProtocolError(f"its messages do not add up to the chunk at byte {chunk.offset}")
        left -= lengths[-1]
    return lengths


def _cut(ranges: Sequence[Range], lengths: list[int]) -> list[Range] | None:
    """Consecutive pieces of these lengths, or None if one would span two ranges."""
    pieces: list[Range] = []
    ranges_left, start = deque(ranges), 0
    for length in lengths:
        if not ranges_left or start + length > len(ranges_left[0]):
            return None
        pieces.append(ranges_left[0][start : start + length])
        start += length
        if start == len(ranges_left[0]):
            ranges_left.popleft()
            start = 0
    return pieces
