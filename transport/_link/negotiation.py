"""Opening a link: both ends try the same backends in the same order, and keep the first that works."""

import functools
import logging
import queue
import socket
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

import anyio
import msgspec
import torch

from .._runtime import CPU, BackendUnavailable, PeerLost, Tasks, current, descriptors, in_thread
from ..backends import Attendance, Backend
from . import fallback, registry, sockets
from .connection import LEASE, Connection, check_lease
from .server import Server
from .wire import Service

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
    ticket: bytes = b""


class _Step(msgspec.Struct, tag=True):
    data: bytes


class _Verdict(msgspec.Struct, tag=True):
    failure: str | None


_offers = msgspec.msgpack.Decoder(_Offer)
_steps: msgspec.msgpack.Decoder[_Step | _Verdict] = msgspec.msgpack.Decoder(_Step | _Verdict)
_Streams = queue.SimpleQueue[socket.socket]


async def as_dialer(
    connection: Connection, settings: Settings, sending: bool, address: str
) -> tuple[str, Backend]:
    connection.post(ours := await _offer(connection, settings))
    theirs = await connection.receive(_offers)

    async def dial() -> socket.socket:
        sock = await sockets.dial(address, Service.STREAM, settings.token, settings.lease, connection.peer)
        try:
            sock.sendall(theirs.ticket)
            with anyio.fail_after(settings.lease):
                await sockets.read(sock, 1)
        except BaseException:
            sock.close()
            raise
        return sock

    return await _choose(connection, settings, sending, ours, theirs, dial)


async def as_listener(
    connection: Connection, settings: Settings, sending: bool, server: Server
) -> tuple[str, Backend]:
    arrived: _Streams = queue.SimpleQueue()
    try:
        with server.ticket(arrived.put) as ticket:
            connection.post(ours := await _offer(connection, settings, ticket))
            theirs = await connection.receive(_offers)
            return await _choose(connection, settings, sending, theirs, ours, arrived)
    finally:
        while not arrived.empty():
            arrived.get().close()


async def _offer(connection: Connection, settings: Settings, ticket: bytes = b"") -> _Offer:
    # On a worker, since the first call imports the plug-ins.
    ranked = () if settings.backends else await in_thread(lambda: registry.ranked(connection.encrypted))
    return _Offer(settings.backends, ranked, ticket)


def _candidates(dialer: _Offer, listener: _Offer) -> tuple[str, ...]:
    if bool(dialer.backends) != bool(listener.backends):
        return dialer.backends or listener.backends or ()
    return tuple(
        name for name in dialer.backends or dialer.ranked if name in (listener.backends or listener.ranked)
    )


async def _choose(
    connection: Connection,
    settings: Settings,
    sending: bool,
    dialer: _Offer,
    listener: _Offer,
    streams: Callable[[], Awaitable[socket.socket]] | _Streams,
) -> tuple[str, Backend]:
    names, named = _candidates(dialer, listener), bool(dialer.backends or listener.backends)
    if not names:
        raise BackendUnavailable(
            f"no backend in common with {connection.peer}: "
            f"one side allows {dialer.backends}, the other {listener.backends}"
        )
    reasons: dict[str, str] = {}
    for name in names:
        outcome = await _Attempt(connection, settings, sending, named, streams).run(name)
        if isinstance(outcome, Backend):
            log.info("using %s with %s", name, connection.peer)
            if not named:
                fallback.warn_if_rdma_is_unused(connection, name, outcome, reasons)
            return name, outcome
        log.info("passed over %s with %s: %s", name, connection.peer, outcome)
        reasons[name] = outcome
    failures = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    error = NoBackendWorks(f"no backend works with {connection.peer}. {failures}")
    error.reasons = reasons
    raise error


class _Attempt:
    """The `Setup` of one backend. `run` is on the I/O thread, and what the backend calls is on its worker."""

    def __init__(
        self,
        connection: Connection,
        settings: Settings,
        sending: bool,
        named: bool,
        streams: Callable[[], Awaitable[socket.socket]] | _Streams,
    ) -> None:
        self.sending, self.named = sending, named
        self.device, self.lease, self.attendance = settings.device, settings.lease, settings.attendance
        self.local_host = connection.local_host
        self.aborted = threading.Event()
        self._connection, self._streams = connection, streams
        self._io = current()
        self._heard: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._verdict: _Verdict | None = None
        self._backend: Backend | None = None

    async def run(self, name: str) -> Backend | str:
        """The opened backend, or why it cannot be used."""
        listening = Tasks(lambda _: self._abort())
        listening.start(self._listen)
        try:
            failure = await in_thread(functools.partial(self._open, name), self._abort)
            self._connection.post(_Verdict(failure))
            await listening.join()
            if self._verdict is None:
                self._connection.check()
            elif self._verdict.failure:
                failure = failure or f"on the peer, {self._verdict.failure}"
            elif self._verdict.failure is None and failure is None and self._backend:
                backend, self._backend = self._backend, None
                return backend
            return failure or "the two ends disagree on its set-up"
        finally:
            await listening.stop()
            if self._backend:
                await in_thread(self._backend.close)

    def exchange(self, data: bytes = b"") -> bytes:
        self._io.soon(self._connection.post, _Step(data))
        if (reply := self._heard.get()) is None:
            self._heard.put(None)
            raise _PeerFailed
        return reply

    def stream(self) -> socket.socket:
        if callable(self._streams):
            try:
                sock = self._io.call_blocking(self._streams)
            except (PeerLost, OSError) as error:
                # The port answered a moment ago, so this is a fault of the network, not of the backend.
                lost = sockets.explained(error, f"lost {self._connection.peer} while opening a link")
                self._io.soon(self._connection.fail, lost)
                raise
            try:
                self.exchange()
            except BaseException:
                sock.close()
                raise
        else:
            self.exchange()  # the peer's connection was handed over before it said this
            sock = self._streams.get_nowait()
        sock.setblocking(True)
        return sock

    def together(self, jobs: Sequence[Callable[[], None]], abort: Callable[[], None]) -> None:
        self._io.workers.together(jobs, abort)

    def _open(self, name: str) -> str | None:
        """None if this half works, and an empty reason if only the peer's half is at fault."""
        try:
            self._backend = registry.load(name)()
            self._backend.open(self)
        except Exception as error:
            if isinstance(error, _PeerFailed) or (isinstance(error, PeerLost) and self.aborted.is_set()):
                return ""
            log.debug("%s did not open", name, exc_info=True)
            if descriptors.ran_out(error):
                return str(descriptors.shortage("the process", descriptors.limit()))
            plain = isinstance(error, BackendUnavailable | OSError | PeerLost)
            return str(error) if plain else f"{type(error).__name__}: {error}"
        return None

    async def _listen(self) -> None:
        while isinstance(message := await self._connection.receive(_steps), _Step):
            self._heard.put(message.data)
        self._verdict = message
        self._heard.put(None)
        if message.failure is not None:
            self.aborted.set()

    def _abort(self) -> None:
        self.aborted.set()
        self._heard.put(None)


class _PeerFailed(BackendUnavailable):
    pass
