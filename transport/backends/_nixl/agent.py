"""The NIXL agent that a process's links share: its registrations, its connections and its chores."""

import atexit
import contextlib
import ctypes
import functools
import itertools
import logging
import os
import queue
import secrets
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..._runtime import BackendUnavailable, Buffer, PeerLost, fault_point
from . import library

log = logging.getLogger("transport")
Chore = Callable[[], bool | None]  # returns True to be run again later
_CHORE_SECONDS = 0.05
_IDLE_PEERS = 64
_lock = threading.Lock()
_agents: dict[str, "Agent"] = {}  # by settings, which are the same for all links of most processes


class Region(NamedTuple):
    """Registered memory, here or on a peer."""

    address: int
    nbytes: int
    cuda: bool
    # Given to NIXL as the device's number, which its UCX plug-in ignores. NIXL cannot forget one region of a
    # peer, and without this it would refuse a new buffer at an old one's address.
    tag: int
    metadata: bytes = b""


@dataclass(eq=False)
class Peer:
    """A connection to another agent, shared by the links to that process."""

    name: bytes
    # A name for each connection lets a process read from itself, and connect anew while an old read hangs.
    alias: str = field(default_factory=lambda: secrets.token_hex(16))
    users: int = 0


class Agent:
    """Exists while this process has a link that uses it. Any thread may call it.

    NIXL's own thread serves the peers' reads and sleeps in between, so they need nothing of Python.
    """

    def __init__(self, settings: str) -> None:
        self.name = secrets.token_hex(16).encode()
        self._settings, self._links = settings, 0
        self._api = api = library.bindings()
        config = api.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = 100_000  # microseconds between two looks when no event wakes the thread
        self._nixl: Any = api.nixlAgent(self.name.decode(), config)
        try:
            with library.keeping_sighup():
                self._nixl.createBackend("UCX", {"engine_config": settings})
        except Exception as error:
            raise BackendUnavailable(
                f"NIXL's UCX does not start ({error}); check the UCX_* variables and `ulimit -l`"
            ) from None
        self._introduction: bytes = self._nixl.getLocalMD()
        # Not NIXL's own lock, for which some calls would wait with the GIL held.
        self._lock = threading.RLock()
        self._tags = itertools.count(1)
        self._regions: dict[int, tuple[Region, torch.Tensor, weakref.finalize[..., Buffer]]] = {}
        self._peers: dict[bytes, Peer] = {}  # the least recently used first
        self._requests: set[int] = set()
        self._chores: queue.SimpleQueue[Chore | None] = queue.SimpleQueue()
        self.later: Callable[[Chore], None] = self._chores.put  # safe in a finalizer
        self._unfinished: list[Chore] = []
        self._janitor = threading.Thread(target=self._do_chores, name="rl-bridge-nixl", daemon=True)
        self._janitor.start()

    @staticmethod
    def join(settings: str) -> "Agent":
        with _lock:
            if settings not in _agents:
                _agents[settings] = Agent(settings)
            _agents[settings]._links += 1
            return _agents[settings]

    def leave(self) -> None:
        with _lock:
            self._links -= 1
            if not self._links and _agents.get(self._settings) is self:
                del _agents[self._settings]
                self._destroy()

    @property
    def introduction(self) -> bytes:
        """What a peer needs to connect."""
        return self.name + self._introduction

    def region(self, buffer: Buffer) -> Region:
        """Register a buffer, once, for as long as it exists."""
        with self._lock:
            if buffer.id not in self._regions:
                tensor = buffer.tensor
                region = Region(tensor.data_ptr(), tensor.nbytes, tensor.is_cuda, next(self._tags))
                try:
                    fault_point("nixl.register", region.nbytes)
                    with library.on(tensor.device):
                        self._live.registerMem(self._described(region))
                except self._api.nixlBackendError as error:
                    remedy = "UCX_TLS must allow cuda" if region.cuda else "RDMA needs `ulimit -l unlimited`"
                    raise BackendUnavailable(f"NIXL refuses to register memory ({error}); {remedy}") from None
                region = region._replace(
                    metadata=self._live.getLocalPartialMD(self._described(region), False)
                )
                collected = weakref.finalize(
                    buffer, self.later, functools.partial(self._deregister, buffer.id)
                )
                self._regions[buffer.id] = region, tensor, collected
            return self._regions[buffer.id][0]

    def connect(self, introduction: bytes) -> Peer:
        name = introduction[: len(self.name)]
        with self._lock:
            if not (peer := self._peers.pop(name, None)):
                self.learn(peer := Peer(name), introduction[len(name) :])
            self._peers[name] = peer
            peer.users += 1
            return peer

    def learn(self, peer: Peer, metadata: bytes) -> None:
        with self._lock:
            self._live.loadRemoteMD(metadata.replace(peer.name, peer.alias.encode(), 1))

    def distrust(self, peer: Peer) -> None:
        """The connection has failed, so the next link makes a new one."""
        with self._lock:
            if self._peers.get(peer.name) is peer:
                del self._peers[peer.name]

    def disconnect(self, peer: Peer) -> None:
        """A good connection is kept for the next link, since UCX frees none whose peer is still alive."""
        with self._lock:
            peer.users -= 1
            idle = [other for other in self._peers.values() if not other.users]
            if len(idle) > _IDLE_PEERS:
                self.distrust(peer := idle[0])
            if self._nixl and not peer.users and self._peers.get(peer.name) is not peer:
                self._nixl.invalidateRemoteMD(peer.alias)

    def prepare(self, peer: Peer, source: Region, target: Region, rows: NDArray[np.int64]) -> int:
        """A read that can be posted again and again. A row has two offsets and a length."""
        theirs, ours = (
            self._api.nixlXferDList(
                self._memory_type(region),
                np.stack([offsets + region.address, rows[:, 2], np.full(len(rows), region.tag)], axis=1),
            )
            for region, offsets in ((source, rows[:, 0]), (target, rows[:, 1]))
        )
        with self._lock:
            request: int = self._live.createXferReq(self._api.NIXL_READ, ours, theirs, peer.alias)
            self._requests.add(request)
            return request

    def post(self, request: int) -> bool:
        """Start a read, and say whether it has ended already."""
        with self._lock:
            return bool(self._live.postXferReq(request) == self._api.NIXL_SUCCESS)

    def ended(self, request: int) -> bool:
        with self._lock:
            return bool(self._live.getXferStatus(request) == self._api.NIXL_SUCCESS)

    def release(self, requests: list[int]) -> None:
        with self._lock:
            for request in self._requests.intersection(requests):
                self._requests.remove(request)
                self._live.releaseXferReq(request)

    @property
    def _live(self) -> Any:
        if self._nixl is None:
            raise PeerLost("this process is exiting")
        return self._nixl

    def _memory_type(self, region: Region) -> Any:
        return self._api.VRAM_SEG if region.cuda else self._api.DRAM_SEG

    def _described(self, region: Region) -> Any:
        return self._api.nixlRegDList(
            self._memory_type(region), [(region.address, region.nbytes, region.tag, "")]
        )

    def _deregister(self, buffer_id: int) -> None:
        with self._lock:
            region, tensor, _ = self._regions.pop(buffer_id)  # the tensor has kept the memory until now
            with library.on(tensor.device):
                self._live.deregisterMem(self._described(region))

    def _do_chores(self) -> None:
        while True:
            due, self._unfinished = self._unfinished, []
            with contextlib.suppress(queue.Empty):
                if (chore := self._chores.get(timeout=_CHORE_SECONDS if due else None)) is None:
                    self._unfinished = due
                    return
                due.append(chore)
                del chore  # while this thread sleeps, it must keep no buffer alive
            self._unfinished = list(filter(_goes_on, due))

    def _destroy(self) -> None:
        """Only this ends the reads that are still under way, in either direction."""
        self._chores.put(None)
        self._janitor.join()
        with self._lock:
            self.release(list(self._requests))
            for region, tensor, collected in self._regions.values():
                collected.detach()
                if not (self._links or self._unfinished):  # the destructor would do this with the GIL held
                    with library.on(tensor.device):
                        self._nixl.deregisterMem(self._described(region))
            self._nixl = None
            self._regions.clear()
        self._unfinished.clear()
        while not self._chores.empty():
            self._chores.get()


def _goes_on(chore: Chore) -> bool:
    try:
        return bool(chore())
    except Exception:
        log.exception("NIXL failed to release something")
        return False


@atexit.register
def _destroy_all() -> None:
    """NIXL's thread must not serve reads while the interpreter frees the memory."""
    with _lock:
        while _agents:
            _agents.popitem()[1]._destroy()


def _disown() -> None:
    """A forked child has none of NIXL's threads, and would wait for them if it destroyed an agent."""
    global _lock
    _lock = threading.Lock()
    while _agents:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_agents.popitem()[1]))


os.register_at_fork(after_in_child=_disown)
