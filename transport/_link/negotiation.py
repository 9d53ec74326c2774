"""Opening a link: both ends try the same backends in the same order, and keep the first that works."""

import contextlib
import functools
import logging
import queue
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TypeVar

import msgspec
import torch

from .._runtime import CPU, BackendUnavailable, PeerLost, Tasks, current, descriptors, in_thread
from ..backends import Attendance, Backend, Pipe
from . import fallback, registry, sockets
from .connection import LEASE, Connection, check_lease
from .server import Server
from .wire import Service

T = TypeVar("T")
log = logging.getLogger("transport")


@dataclass
class Settings:
    """One end's side of the bargain, shared by all of its links."""

    token: bytes
    lease: float
    backends: registry.Choice
    device: torch.device = CPU
    attendance: Attendance = field(default_factory=Attendance)

    @classmethod
    def checked(
        cls,
        backend: str | Sequence[str] = "auto",
        token: str | bytes | None = None,
        lease: float = LEASE,
        device: torch.device | str | None = None,
    ) -> "Settings":
        """From a user's arguments, on the user's thread, whose current CUDA device is the default."""
        if device is None:
            device = "cuda" if torch.cuda.is_initialized() else "cpu"
        device = torch.device(device)
        if device.type == "meta":
            raise ValueError("device must be one that has memory, not meta")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return cls(sockets.job_token(token), check_lease(lease), registry.choice(backend), device)


class NoBackendWorks(BackendUnavailable):
    """Every backend that both ends allow has failed to open."""

    reasons: Mapping[str, str] = MappingProxyType({})
    """Why each backend that was tried did not open."""


class _Offer(msgspec.Struct):
    backends: registry.Choice
    ranked: tuple[str, ...]  # what `auto` would try from this end


class _Step(msgspec.Struct, tag=True):
    data: bytes


class _Verdict(msgspec.Struct, tag=True):
    failure: str | None


_offers = msgspec.msgpack.Decoder(_Offer)
_steps: msgspec.msgpack.Decoder[_Step | _Verdict] = msgspec.msgpack.Decoder(_Step | _Verdict)


async def negotiate(
    control: Connection, settings: Settings, sending: bool, way: str | Server
) -> tuple[str, Backend, Pipe | None]:
    """`way` is how further connections come about: the address that was dialled, or the server that answered."""
    # On a worker, since the first call imports the plug-ins.
    ranked = () if settings.backends else await in_thread(lambda: registry.ranked(control.encrypted))
    control.post(ours := _Offer(settings.backends, ranked))
    theirs = await control.receive(_offers)
    dialer, listener = (theirs, ours) if isinstance(way, Server) else (ours, theirs)
    names, named = _candidates(dialer, listener), bool(dialer.backends or listener.backends)
    if not names:
        raise BackendUnavailable(
            f"no backend in common with {control.peer}: "
            f"one side allows {dialer.backends}, the other {listener.backends}"
        )
    reasons: dict[str, str] = {}
    for name in names:
        outcome = await _Attempt(control, settings, sending, named, way).run(name)
        if not isinstance(outcome, str):
            log.info("using %s with %s", name, control.peer)
            if not named:
                fallback.warn_if_rdma_is_unused(control, name, outcome[0], reasons)
            return name, *outcome
        log.info("passed over %s with %s: %s", name, control.peer, outcome)
        reasons[name] = outcome
    failures = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    error = NoBackendWorks(f"no backend works with {control.peer}. {failures}")
    error.reasons = reasons
    raise error


def _candidates(dialer: _Offer, listener: _Offer) -> tuple[str, ...]:
    if bool(dialer.backends) != bool(listener.backends):
        return dialer.backends or listener.backends or ()
    return tuple(
        name for name in dialer.backends or dialer.ranked if name in (listener.backends or listener.ranked)
    )


class _Attempt:
    """The `Setup` of one backend. `run` is on the I/O thread, and what the backend calls is on its worker."""

    def __init__(
        self, control: Connection, settings: Settings, sending: bool, named: bool, way: str | Server
    ) -> None:
        self.sending, self.named, self.local_host = sending, named, control.local_host
        self.device, self.lease, self.attendance = settings.device, settings.lease, settings.attendance
        self.aborted = threading.Event()
        self._control, self._token, self._way, self._io = control, settings.token, way, current()
        # What the peer has said, and the streams that it has opened. None means that no more will come.
        self._heard: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._arrived: queue.SimpleQueue[socket.socket | None] = queue.SimpleQueue()
        self._ticket = b""
        self._verdict: _Verdict | None = None
        self._undo = contextlib.ExitStack()

    async def run(self, name: str) -> tuple[Backend, Pipe | None] | str:
        """The opened backend and its pipe, or why it cannot be used."""
        listening = Tasks(lambda _: self._abort())
        listening.start(self._listen)
        # A ticket of its own, so that no later attempt is handed a stream that was meant for this one.
        way = self._way
        tickets = way.ticket(self._arrived.put) if isinstance(way, Server) else contextlib.nullcontext(b"")
        try:
            with tickets as self._ticket:
                ours = await in_thread(functools.partial(self._open, name), self._abort)
            self._control.post(_Verdict(failure := ours if isinstance(ours, str) else None))
            await listening.join()
            if self._verdict is None:
                self._control.check()
            elif self._verdict.failure:
                failure = failure or f"on the peer, {self._verdict.failure}"
            elif self._verdict.failure is None and failure is None:
                self._undo.pop_all()
                return ours
            return failure or "the two ends disagree on its set-up"
        finally:
            await listening.stop()
            while not self._arrived.empty():
                if sock := self._arrived.get():
                    sock.close()
            await in_thread(self._undo.close)

    def exchange(self, data: bytes = b"") -> bytes:
        self._io.soon(self._control.post, _Step(data))
        return _next(self._heard)

    def stream(self) -> socket.socket:
        ticket = self.exchange(self._ticket)
        sock = _next(self._arrived) if isinstance(self._way, Server) else self._dial(self._way, ticket)
        sock.setblocking(True)
        return sock

    def _dial(self, address: str, ticket: bytes) -> socket.socket:
        peer = self._control.peer
        try:
            return self._io.call_blocking(
                lambda: sockets.dial(address, Service.STREAM, self._token, self.lease, peer, ticket)
            )
        except PeerLost as error:
            # The port answered a moment ago, so this is a fault of the network, not of the backend.
            self._io.soon(self._control.fail, sockets.explained(error, f"lost {peer} while opening a link"))
            raise

    def together(self, jobs: Sequence[Callable[[], None]], abort: Callable[[], None]) -> None:
        self._io.workers.together(jobs, abort)

    def _open(self, name: str) -> tuple[Backend, Pipe | None] | str:
        """This half, or why it does not work. The reason is empty if only the peer's half is at fault."""
        try:
            backend, pipe = registry.load(name)(), None
            self._undo.callback(backend.close)
            backend.open(self)
            if self.sending != isinstance(self._way, Server):  # the dialer sends, so this is a channel
                pipe = backend.pipe(self)
                self._undo.callback(pipe.close)
        except Exception as error:
            if isinstance(error, _PeerFailed) or (isinstance(error, PeerLost) and self.aborted.is_set()):
                return ""
            log.debug("%s did not open", name, exc_info=True)
            if descriptors.ran_out(error):
                return str(descriptors.shortage("the process", descriptors.limit()))
            plain = isinstance(error, BackendUnavailable | OSError | PeerLost)
            return str(error) if plain else f"{type(error).__name__}: {error}"
        return backend, pipe

    async def _listen(self) -> None:
        while isinstance(message := await self._control.receive(_steps), _Step):
            self._heard.put(message.data)
        self._verdict = message
        self._end_waits()
        if message.failure is not None:
            self.aborted.set()

    def _abort(self) -> None:
        self.aborted.set()
        self._end_waits()

    def _end_waits(self) -> None:
        self._heard.put(None)
        self._arrived.put(None)


def _next(items: "queue.SimpleQueue[T | None]") -> T:
    if (item := items.get()) is None:
        items.put(None)
        raise _PeerFailed
    return item


class _PeerFailed(BackendUnavailable):
    pass
