"""NCCL send and recv, on one non-blocking two-rank communicator for each link.

A GPU may run kernels strictly in launch order, so two links launched in opposite orders at their two ends
would wait for each other forever. Each launch therefore holds the turns of both GPUs, taken in the order of
their keys. That puts the launches of all processes in one order, and the earliest can always finish.
"""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

import msgspec
import torch

from .._runtime import BackendUnavailable, PeerLost, msgpack
from .._runtime.cuda import driver, nccl, streams
from . import _gpu
from ._base import Backend, Setup
from ._nccl_owner import Lane, NcclOwner
from ._payload import Chunk, Payload

T = TypeVar("T")
_SLOTS = 2
_GLANCE = 0.05  # how long any wait lasts before it looks whether the link has ended
_CLOSE_SECONDS = 2.0
_YES, _NO, _LANDED = b"y", b"n", b"l"


class _Hello(msgspec.Struct):
    key: bytes
    gpu: str
    host_id: str
    chunk_mib: int


_hellos = msgspec.msgpack.Decoder(_Hello)


class Nccl(Backend):
    """A NCCL communicator of two ranks."""

    background = False

    def __init__(self) -> None:
        self._lane = Lane()
        self._joined: NcclOwner | None = None
        self._stream: driver.Stream | None = None
        self._signals: _gpu.Signals | None = None
        self._opening: threading.Event | None = None
        self._slots: dict[int, torch.Tensor] = {}

    def open(self, setup: Setup) -> None:
        self._index, self.device = _gpu.own_gpu(setup)
        self._sending, self._attendance, self._lease = setup.sending, setup.attendance, setup.lease
        self._background = _gpu.setting("RL_BRIDGE_NCCL_BACKGROUND", 0, 0, 1)
        self._patience = _gpu.setting("RL_BRIDGE_NCCL_TIMEOUT", 60, 1, 86400)
        self._opening, lane = setup.aborted, self._lane
        self._stream = self._marks = driver.Stream(self._index, _SLOTS)
        self._joined = self._owner = NcclOwner.join(self._index, lane)
        self._call(nccl.check)
        self._greet(setup)
        self._signals = self._peer = _gpu.Signals(setup.stream())
        # Last, because NCCL keeps a thread and a port for an id until both ranks have used it.
        unique_id = self._call(nccl.unique_id) if setup.sending else b""
        unique_id += setup.exchange(unique_id)
        self._call(lambda: lane.connect(unique_id, setup.sending))
        self._until(lambda: self._call(lane.ready), "connect (see NCCL_SOCKET_IFNAME)")
        self._opening = None

    def _greet(self, setup: Setup) -> None:
        gpu, host_id = streams.uuids()[self._index], os.environ.get("NCCL_HOSTID", "")
        ours = _Hello(self._owner.key, gpu, host_id, _gpu.chunk_mib(self._index))
        theirs = msgpack.from_peer(_hellos, setup.exchange(msgspec.msgpack.encode(ours)))
        if (ours.gpu, ours.host_id) == (theirs.gpu, theirs.host_id):
            raise BackendUnavailable('both ends are on one GPU, which NCCL refuses; use backend="cuda_ipc"')
        self._first = ours.key < theirs.key
        self._chunk = min(ours.chunk_mib, theirs.chunk_mib) << 20

    def send(self, payload: Payload) -> None:
        self._transfer(payload)

    def recv(self, payload: Payload) -> None:
        self._transfer(payload)

    def _transfer(self, payload: Payload) -> None:
        """While one chunk travels, the next is packed and launched and the one before is unpacked."""
        travelling: tuple[Chunk, torch.Tensor, int] | None = None
        try:
            for turn, chunk in enumerate(payload.chunks(self._chunk)):
                slot, wait = turn % _SLOTS, 0.0
                data = self._prepare(chunk, slot)
                while not self._launch(data, slot, wait):
                    if travelling:
                        self._finish(*travelling)
                    travelling, wait = None, _GLANCE
                if travelling:
                    self._finish(*travelling)
                travelling = chunk, data, slot
            if travelling:
                self._finish(*travelling)
        except BaseException:
            self.abort()
            raise

    def _prepare(self, chunk: Chunk, slot: int) -> torch.Tensor:
        """What NCCL is given. It never writes to the caller's memory, since it cannot be stopped at will."""
        if self._sending and (flat := chunk.flat()) is not None and streams.gpu(flat.device) == self._index:
            return flat
        if slot not in self._slots or len(self._slots[slot]) < chunk.nbytes:
            size = _gpu.slot_size(chunk.nbytes, self._chunk)
            self._slots[slot] = streams.scratch((size,), torch.uint8, self._index)
        data = self._slots[slot][: chunk.nbytes]
        if self._sending:
            chunk.pack(data)
        return data

    def _launch(self, data: torch.Tensor, slot: int, wait: float) -> bool:
        """Launch at both ends, or at neither if either's caller is elsewhere."""
        peer, lane = self._peer, self._lane
        # Before any turn is taken, so that a peer that is absent, slow or frozen holds up no other link.
        here = self._attended(wait)
        peer.say(_YES if here else _NO)
        if peer.hear() != _YES or not here:
            return False
        agreed = self._first or peer.hear() == _YES
        while not self._owner.turn.acquire(timeout=_GLANCE):
            self._check()
        try:
            agreed = agreed and self._attended(0.0)
            peer.say(_YES if agreed else _NO)
            if self._first:
                agreed = peer.hear() == _YES
            if agreed:
                if not self._call(functools.partial(lane.launch, data, self._marks.handle)):
                    self._until(lambda: self._call(lane.ready), "launch")
                self._marks.mark(slot)
        finally:
            self._owner.turn.release()
        return agreed

    def _finish(self, chunk: Chunk, data: torch.Tensor, slot: int) -> None:
        asked = time.monotonic()

        def ended() -> bool:
            nonlocal asked
            if time.monotonic() - asked > _GLANCE:
                self._call(self._lane.ready)  # raises if NCCL has noticed a fault
                asked = time.monotonic()
            return self._marks.passed(slot)

        self._until(ended, f"move {chunk.nbytes} bytes")
        self._call(self._lane.landed)
        # A revoked kernel ends early, and can let its peer's end too, with any bytes. So the sender vouches.
        if self._sending:
            self._peer.say(_LANDED)
        else:
            self._peer.expect(_LANDED)
            chunk.unpack(data)
            chunk.done = True

    def _attended(self, wait: float) -> bool:
        return bool(self._background) or self._attendance.wait(wait)

    def _call(self, job: Callable[[], T]) -> T:
        future, start = self._owner.submit(self._lane, job), time.monotonic()
        while True:
            try:
                return future.result(_GLANCE)
            except TimeoutError:
                self._check(start, "return from an abort" if self._owner.aborting else "return from a call")

    def _until(self, condition: Callable[[], bool], what: str) -> None:
        start = time.monotonic()
        while not condition():
            self._check(start, what)
            time.sleep(min((time.monotonic() - start) / 64, 0.005))  # late by at most a 64th

    def _check(self, start: float | None = None, what: str = "") -> None:
        if self._lane.ended.is_set() or (self._opening and self._opening.is_set()):
            raise PeerLost("the link has ended")
        if start is not None and time.monotonic() - start > self._patience:
            raise PeerLost(
                f"NCCL did not {what} within {self._patience} s; run with NCCL_DEBUG=WARN to see why, "
                "or raise RL_BRIDGE_NCCL_TIMEOUT"
            )

    def abort(self) -> None:
        if self._joined:
            self._joined.end(self._lane)
        if self._signals:
            self._signals.abort()

    def close(self) -> None:
        self.abort()
        self._slots.clear()
        if self._signals:
            self._signals.close()
        if self._joined:  # a process should not exit in the middle of an abort, but may have to
            give_up = time.monotonic() + min(self._lease, _CLOSE_SECONDS)
            while not (self._lane.gone.wait(0.005) or self._joined.busy() or time.monotonic() > give_up):
                pass
        if self._stream and self._joined and not self._lane.gone.is_set():
            # A launch that is under way still has the stream's handle, until the owner aborts and drops the lane.
            weakref.finalize(self._lane, self._stream.close).atexit = False
        elif self._stream:
            self._stream.close()
