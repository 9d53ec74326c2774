"""The one thread that calls NCCL for a GPU, and that disposes of the communicators of ended links."""

import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from .._runtime import PeerLost
from .._runtime.cuda import driver, nccl

T = TypeVar("T")
log = logging.getLogger("transport")
_REVOKE_SECONDS = 10.0  # then abort, whether or not the kernels have ended
_POLL_SECONDS = 0.002
_lock = threading.Lock()
_owners: "dict[int, NcclOwner]" = {}
_abandoned: "list[Lane]" = []


class Lane:
    """A link's communicator, and what it may still touch. The methods run on the owner's thread."""

    def __init__(self) -> None:
        self.ended = threading.Event()
        self.gone = threading.Event()
        self.in_flight: list[torch.Tensor] = []
        """The memory of kernels that may be running. It outlives the link, until the abort has returned."""
        self.revoked = False
        self._stop_by = 0.0
        self._comm: nccl.Communicator | None = None
        self._settled = False

    def connect(self, unique_id: bytes, sending: bool) -> None:
        self._comm = nccl.Communicator(unique_id, sending)

    def launch(self, data: torch.Tensor, stream: int) -> bool:
        """Whether the launch has taken effect already. If not, poll `ready`."""
        assert self._comm
        self.ready()  # an error met here, and not inside the launch, leaves it revocable
        self._settled = False
        self.in_flight.append(data)
        self._comm.launch(data, stream)
        give_up = time.monotonic() + _POLL_SECONDS
        while not self.ready() and time.monotonic() < give_up:
            time.sleep(0)
        return self._settled

    def ready(self) -> bool:
        ready = self._comm is not None and self._comm.ready()
        self._settled |= ready
        return ready

    def landed(self) -> None:
        self.ready()  # a kernel that has ended proves nothing if the communicator has an error
        del self.in_flight[0]

    def stop(self) -> bool:
        """Revoke the kernels in flight, and say whether there is nothing more to wait for.

        Raises if a kernel may be running that cannot be revoked.
        """
        if self._comm is None or not self.in_flight:
            return True
        self._stop_by = self._stop_by or time.monotonic() + _REVOKE_SECONDS
        pending = self._pending()
        if self._settled and not self.revoked:
            self.revoked = True
            self._comm.revoke()
            return False
        # Only abort is safe after a launch that failed or is under way, and a first one waits for the peer.
        if not self._settled and len(self.in_flight) == 1:
            return True
        if self.revoked and not pending:
            return True  # however long other links then put off its abort
        if time.monotonic() > self._stop_by or not pending:
            raise PeerLost("its kernels have not ended")
        return False

    def abort(self) -> None:
        if self._comm:
            self._comm.abort()
        self.in_flight.clear()

    def _pending(self) -> bool:
        try:
            return not self.ready()
        except PeerLost:
            return False


class NcclOwner:
    """Lives for as long as its GPU has communicators."""

    def __init__(self, index: int) -> None:
        self.key = secrets.token_bytes(16)
        """Orders the owners of all processes, which is the order in which a link takes their turns."""
        self.turn = threading.Lock()
        self.aborting = False
        self._index = index
        self._lanes: list[Lane] = []
        self._jobs: queue.SimpleQueue[tuple[Lane, Callable[[], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )

    @classmethod
    def join(cls, index: int, lane: Lane) -> "NcclOwner":
        with _lock:
            owner = _owners.get(index)
            if owner is None:
                owner = cls(index)
                threading.Thread(target=owner._run, name=f"rl-bridge-nccl-{index}", daemon=True).start()
                _owners[index] = owner
            owner._lanes = [*owner._lanes, lane]
        return owner

    def submit(self, lane: Lane, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((lane, job, future))
        return future

    def end(self, lane: Lane) -> None:
        lane.ended.set()
        self._jobs.put(None)

    def busy(self) -> bool:
        """Whether a live link has a kernel in flight."""
        return any(lane.in_flight and not lane.ended.is_set() for lane in self._lanes)

    def _run(self) -> None:
        with driver.on(self._index):
            while True:
                self._serve(_POLL_SECONDS if any(lane.ended.is_set() for lane in self._lanes) else None)
                self._dispose()
                with _lock:
                    if not self._lanes:
                        del _owners[self._index]
                        return

    def _serve(self, timeout: float | None) -> None:
        try:
            item = self._jobs.get(timeout=timeout)
        except queue.Empty:
            return
        if item:
            lane, job, future = item
            try:
                if lane.ended.is_set():
                    raise PeerLost("the link has ended")
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    def _dispose(self) -> None:
        """Revoke every ended link, then abort one.

        An abort waits for every kernel on the GPU, and meanwhile this thread can revoke none. So it is put
        off until no kernel is left that another death could strand.
        """
        # In this order, so that a link that ends in between is seen by at least one of the two.
        waiting = self.busy()
        ended = [lane for lane in self._lanes if lane.ended.is_set()]
        unrevoked = []
        for lane in ended:
            try:
                waiting |= not lane.stop()
            except Exception as error:
                log.warning("NCCL could not revoke a communicator (%s), so it is aborted at once", error)
                unrevoked.append(lane)
        if unrevoked:
            self._abort(unrevoked[0])
        elif ended and not waiting:
            # First one whose launch is still under way: it could yet start a kernel.
            self._abort(max(ended, key=lambda lane: bool(lane.in_flight) and not lane.revoked))

    def _abort(self, lane: Lane) -> None:
        self.aborting = True
        try:
            lane.abort()
        except Exception:
            log.warning("NCCL could not abort a communicator; its memory is given up", exc_info=True)
            _abandoned.append(lane)
        self.aborting = False
        with _lock:
            self._lanes = [other for other in self._lanes if other is not lane]
        lane.gone.set()
