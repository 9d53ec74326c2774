"""NIXL: one-sided reads of host and CUDA memory, over RDMA, or over TCP where it is named without RDMA.

NIXL cannot cancel a read. When a link ends in the middle of one, each end keeps the memory that it touches:
the reader until the read has ended, and the source until the reader has hung up a second stream, the tether.
"""

import contextlib
import functools
import logging
import os
import secrets
import select
import socket
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from ..._runtime import CPU, BackendUnavailable, Buffer, PeerLost, ProtocolError, TransportError, msgpack
from .._base import Setup
from .._one_sided import OneSidedBackend
from .._payload import Payload
from .._ranges import Ranges
from . import library
from .agent import Agent, Peer, Region

log = logging.getLogger("transport")
_AT_ONCE = 16384  # ranges in flight: UCX takes memory for each that has to wait
_SHORT_WITHOUT_RDMA = 64 << 10  # there, a range costs about as much as copying this
_PROBE = 16
_LEAST_PAUSE, _MOST_PAUSE = 20e-6, 1e-3
_DRAIN_SECONDS = 1.0


class _Terms(msgspec.Struct):
    why_no_rdma: str | None
    segments: dict[str, str]


class _Handle(msgspec.Struct, array_like=True):
    agent: bytes
    region: Region


class _Invitation(msgspec.Struct):
    introduction: bytes
    probe: bytes  # a handle
    nonce: bytes  # what it holds


class _Prepared(NamedTuple):
    between: tuple[bytes, int]
    requests: list[int]


_terms, _handles, _invitations = map(msgspec.msgpack.Decoder, (_Terms, _Handle, _Invitation))


class Nixl(OneSidedBackend):
    """One-sided reads through NIXL."""

    rank = 30

    def __init__(self) -> None:
        self._agent: Agent
        self._peer: Peer
        self._aborted = threading.Event()
        self._owned = contextlib.ExitStack()  # what must last as long as a read may go on
        self._joined = False
        self._tether: socket.socket | None = None
        self._prepared: weakref.WeakKeyDictionary[Ranges, _Prepared] = weakref.WeakKeyDictionary()
        self._learned: dict[bytes, Region] = {}
        self._flying: tuple[int, Ranges, Buffer] | None = None
        self._lent: list[Buffer] = []

    def open(self, setup: Setup) -> None:
        self._agree(setup)
        self.device = setup.device
        self.short_range = 0 if self.rdma else _SHORT_WITHOUT_RDMA
        super().open(setup)
        self._tether = self._owned.enter_context(setup.stream())
        with library.on(self.device):
            self._agent = Agent.join(library.settings(setup.local_host, rdma=self.rdma))
            self._joined = True
            if self.device.type == "cuda":
                self._try_gpu_memory()
            self._probe(setup)

    def _agree(self, setup: Setup) -> None:
        ours = _Terms(library.why_no_rdma(setup.local_host), library.segment_sizes())
        if ours.why_no_rdma and not setup.named:
            raise BackendUnavailable(ours.why_no_rdma)  # and without RDMA, tcp is the better choice
        library.package()
        theirs = msgpack.from_peer(_terms, setup.exchange(msgspec.msgpack.encode(ours)))
        if theirs.segments != ours.segments:
            raise BackendUnavailable(
                f"UCX's segment sizes are {ours.segments} here and {theirs.segments} on the peer; set them alike"
            )
        self.rdma = not (ours.why_no_rdma or theirs.why_no_rdma)
        if not self.rdma:
            reason = f"nixl goes without RDMA: {ours.why_no_rdma or f'on the peer, {theirs.why_no_rdma}'}"
            log.info(reason)
            if library.expects_rdma(setup.local_host):
                warnings.warn(reason, RuntimeWarning, stacklevel=1)

    def _try_gpu_memory(self) -> None:
        try:
            self._agent.region(Buffer(_PROBE, self.device))
        except BackendUnavailable as error:
            log.warning("nixl moves GPU tensors through host memory: %s", error)
        else:
            self.readable = self.device

    def _probe(self, setup: Setup) -> None:
        """Read random bytes, while `auto` can still fall back."""
        probe = Buffer(_PROBE, CPU)
        if setup.sending:
            nonce = secrets.token_bytes(_PROBE)
            probe.tensor.numpy()[:] = np.frombuffer(nonce, np.uint8)
            self._lent = [probe]
            invitation = _Invitation(self._agent.introduction, self.register(probe), nonce)
            setup.exchange(msgspec.msgpack.encode(invitation))
            setup.exchange()
            self._lent = []
            return
        invitation = msgpack.from_peer(_invitations, setup.exchange())
        whole = Ranges(np.array([0]), np.array([0]), np.array([_PROBE]))
        try:
            self._peer = self._agent.connect(invitation.introduction)
            self._owned.callback(self._agent.disconnect, self._peer)
            self._move(invitation.probe, whole, probe, setup.aborted, time.monotonic() + 2 * setup.lease)
        except BackendUnavailable:
            raise
        except Exception as error:
            way = "RDMA: check the fabric, UCX_NET_DEVICES and UCX_IB_GID_INDEX" if self.rdma else "TCP"
            raise BackendUnavailable(f"NIXL cannot read from the peer ({error}) over {way}") from None
        if probe.tensor.numpy().tobytes() != invitation.nonce:
            raise BackendUnavailable("the peer's memory reads wrongly through NIXL; check the IOMMU")
        setup.exchange()

    def register(self, buffer: Buffer) -> bytes:
        return msgspec.msgpack.encode(_Handle(self._agent.name, self._agent.region(buffer)))

    def send(self, payload: Payload) -> None:
        try:
            super().send(payload)
        except BaseException:
            self._lent = [buffer for buffer in (payload.buffer, self._slots) if buffer]
            raise

    def read(self, handle: bytes, ranges: Ranges, into: Buffer) -> None:
        with library.on(self.device):
            self._move(handle, ranges, into, self._aborted, float("inf"))

    def _move(
        self, handle: bytes, ranges: Ranges, into: Buffer, aborted: threading.Event, deadline: float
    ) -> None:
        with self._blaming_the_connection():
            for request in self._requests(handle, ranges, into):
                self._flying, started = (request, ranges, into), time.monotonic()
                ended = self._agent.post(request)
                while not ended:
                    # NIXL has nothing to sleep on. These pauses cost at most a sixteenth of the read's time.
                    now = time.monotonic()
                    if aborted.wait(min(max((now - started) / 16, _LEAST_PAUSE), _MOST_PAUSE)):
                        raise PeerLost("its connection closed")
                    if now > deadline:
                        raise TimeoutError("no answer in twice the lease")
                    ended = self._agent.ended(request)
                self._flying = None
                if aborted.is_set():
                    raise PeerLost("its connection closed")

    def _requests(self, handle: bytes, ranges: Ranges, into: Buffer) -> list[int]:
        source = self._source(handle)
        prepared = self._prepared.get(ranges)
        if prepared is None or prepared.between != (handle, into.id):
            target = self._agent.region(into)
            rows = np.stack([ranges.sources, ranges.targets, ranges.lengths], axis=1)
            prepared = self._prepared[ranges] = _Prepared((handle, into.id), [])
            weakref.finalize(
                ranges, self._agent.later, functools.partial(self._agent.release, prepared.requests)
            )
            for at in range(0, len(rows), _AT_ONCE):
                prepared.requests.append(
                    self._agent.prepare(self._peer, source, target, rows[at : at + _AT_ONCE])
                )
        return prepared.requests

    def _source(self, handle: bytes) -> Region:
        if handle not in self._learned:
            decoded = msgpack.from_peer(_handles, handle)
            if decoded.agent != self._peer.name:
                raise ProtocolError("it offered a stale handle, from a process or a link that has ended")
            self._agent.learn(self._peer, decoded.region.metadata)
            self._learned[handle] = decoded.region
        return self._learned[handle]

    def forget(self, handle: bytes) -> None:
        self._learned.pop(handle, None)

    @contextlib.contextmanager
    def _blaming_the_connection(self) -> Iterator[None]:
        try:
            yield
        except TransportError:
            raise
        except Exception as error:  # NIXL's errors have no base class of their own
            self._agent.distrust(self._peer)
            raise PeerLost(f"a read failed: {error}") from error

    def abort(self) -> None:
        self._aborted.set()
        super().abort()

    def close(self) -> None:
        super().close()
        # Over RDMA the NIC refuses a late read. Over TCP, UCX would serve it from freed memory.
        lent = self._lent if not self.rdma or "UCX_TLS" in os.environ else []
        if self._flying:
            self._agent.later(_Remains(self._owned, self._flying, _reading(self._agent, self._flying[0])))
        elif lent and self._tether:
            self._agent.later(_Remains(self._owned, lent, _lending(self._tether)))
        else:
            self._owned.close()
        self._flying, self._lent = None, []
        if self._joined:
            self._agent.leave()


class _Remains:
    """A chore that keeps memory and a closed link's resources until `waits` ends, or the agent does."""

    def __init__(self, owned: contextlib.ExitStack, memory: object, waits: Iterator[bool]) -> None:
        self._memory, self._waits = memory, waits
        weakref.finalize(self, owned.close).atexit = False

    def __call__(self) -> bool:
        return next(self._waits, False)


def _reading(agent: Agent, request: int) -> Iterator[bool]:
    with contextlib.suppress(Exception):  # a read that has failed has ended too
        while not agent.ended(request):
            yield True


def _lending(tether: socket.socket) -> Iterator[bool]:
    hung_up = select.poll()
    hung_up.register(tether, select.POLLRDHUP)
    while not hung_up.poll(0):
        yield True
    deadline = time.monotonic() + _DRAIN_SECONDS  # in which UCX notices a reader that has died
    while time.monotonic() < deadline:
        yield True
