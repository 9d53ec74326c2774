"""A control connection: framed messages both ways, and heartbeats that tell a frozen peer from a quiet one."""

import asyncio
import contextlib
import copy
import enum
import fcntl
import logging
import math
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import Annotated, TypeVar

import anyio
import msgspec

from .._runtime import Closed, PeerLost, ProtocolError, Signal, Tasks, TransportError, msgpack
from . import sockets, wire

T = TypeVar("T")
log = logging.getLogger("transport")
LEASE = 5.0
_BEATS_PER_LEASE = 5
_MAX_BACKLOG = 4 * wire.MAX_FRAME
_READ = 1 << 16  # more than a TLS record, so that none is left half read where no poll would see it
_RECORDS = 64  # a read under TLS gives one record, which may be one small message
_OVERHEAD = 128  # what a waiting message takes besides its bytes
_SIOCOUTQNSD = 0x894B  # Linux: the bytes that a socket has not yet sent


class _Hello(msgspec.Struct):
    lease: Annotated[float, msgspec.Meta(ge=0.05)]


_hello = msgspec.msgpack.Decoder(_Hello)


def check_seconds(name: str, value: float, least: float = 0.0) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= least:
        raise ValueError(f"{name} must be a number of seconds, at least {least:g}, not {value!r}")
    return float(value)


def check_timeout(timeout: float | None) -> None:
    if timeout is not None:
        check_seconds("timeout", timeout)


def check_lease(lease: float) -> float:
    if check_seconds("lease", lease, 0.05) == math.inf:
        raise ValueError("lease must be finite, or a frozen peer would be waited for forever")
    return float(lease)


class Connection:
    """Lives on the I/O thread. After a failure, messages that had arrived are still handed out."""

    def __init__(self, sock: socket.socket, peer: str, lease: float) -> None:
        self.peer = peer
        self.lease = lease
        self.local_host: str = sock.getsockname()[0]
        self.error: TransportError | None = None
        self.hung_up = False  # the peer closed it, which is then the error
        self.encrypted = isinstance(sock, ssl.SSLSocket)
        self._sock = sock
        self._frames = wire.Frames()
        self._inbox: deque[bytearray] = deque()
        self._backlog = 0
        self._outbox = bytearray()
        self._peer_lease: float | None = None
        self._heard = time.monotonic()
        self._changed = Signal()
        self._greeted = Signal()
        self._on_end: list[Callable[[], None]] = []
        self._tasks = Tasks(self._broke)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock, self._readable)  # a task would register anew for every message
        self._tasks.start(self._beat)
        self.post(_Hello(lease))

    @classmethod
    async def dial(
        cls, address: str, service: enum.IntEnum, token: bytes, lease: float, peer: str
    ) -> "Connection":
        return cls(await sockets.dial(address, service, token, lease, peer), peer, lease)

    def post(self, message: msgspec.Struct) -> None:
        """Send without waiting. A failure shows in `receive`."""
        self.post_frame(wire.frame(message))

    def post_frame(self, frame: bytes | bytearray) -> None:
        if self.error:
            return
        waiting = bool(self._outbox)
        self._outbox += frame
        if len(self._outbox) > _MAX_BACKLOG:
            self._broke(PeerLost("it has stopped reading"))
        elif not waiting and not self._write():
            self._tasks.start(self._drain)

    async def receive(self, decoder: msgspec.msgpack.Decoder[T]) -> T:
        while not self._inbox:
            self.check()
            await self._changed.wait()
        body = self._inbox.popleft()
        self._backlog -= len(body) + _OVERHEAD
        try:
            return msgpack.from_peer(decoder, body)
        except ProtocolError as error:
            raise self.violation(str(error)) from None

    def check(self) -> None:
        if self.error:
            raise copy.copy(self.error)

    def violation(self, what: str) -> ProtocolError:
        """End the connection because the peer broke the protocol, and return the error to raise."""
        error = ProtocolError(f"dropped {self.peer}: {what}")
        self._inbox.clear()
        self.fail(error)
        return error

    def on_end(self, callback: Callable[[], None]) -> None:
        if self.error:
            callback()
        else:
            self._on_end.append(callback)

    def fail(self, error: TransportError) -> None:
        if self.error:
            return
        self.error = error
        self._loop.remove_reader(self._sock)
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        self._tasks.cancel()
        self._changed.notify()
        while self._on_end:
            try:
                self._on_end.pop()()
            except Exception:
                log.exception("a clean-up failed after the connection to %s ended", self.peer)

    async def aclose(self, linger: float = 0.0) -> None:
        """Close, first giving what was posted up to `linger` seconds to leave."""
        try:
            with anyio.move_on_after(linger):
                await self._changed.until(lambda: self.error or not self._outbox)
                # The peer's next heartbeat would reset a closed socket, and drop what the kernel still holds.
                while not self.error and self._unsent():
                    await anyio.sleep(0.005)
        finally:
            if not self.error:
                with contextlib.suppress(OSError):
                    # Past TLS, if any. Unread heartbeats would turn the close into a reset.
                    socket.socket.recv(self._sock, _READ)
            self.fail(Closed(f"the connection to {self.peer} was closed by this side"))
            await self._tasks.stop()
            self._sock.close()

    def _unsent(self) -> bool:
        try:
            return any(fcntl.ioctl(self._sock, _SIOCOUTQNSD, bytes(4)))
        except OSError:
            return False

    def _broke(self, error: Exception) -> None:
        self.fail(sockets.explained(error, f"lost {self.peer}"))

    def _write(self) -> bool:
        try:
            del self._outbox[: self._sock.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # the reader reports it, after the peer's last words
        return not self._outbox

    async def _drain(self) -> None:
        while True:
            await anyio.wait_writable(self._sock)
            if self._write():
                return self._changed.notify()

    def _read(self) -> bool:
        try:
            data = self._sock.recv(_READ)
        except BlockingIOError:
            return False
        if not data:
            self.hung_up = True
            raise PeerLost("its connection closed")
        self._heard = time.monotonic()
        for body in self._frames.feed(data):
            if self._peer_lease is None:
                self._peer_lease = msgpack.from_peer(_hello, body).lease
                self._greeted.notify()
                continue
            self._inbox.append(body)
            self._backlog += len(body) + _OVERHEAD
            self._changed.notify()
        if self._backlog > _MAX_BACKLOG:
            raise ProtocolError(f"it sent more than {_MAX_BACKLOG} bytes of messages that nobody asked for")
        return True

    def _readable(self) -> None:
        try:
            if self._read() and self.encrypted:
                for _ in range(_RECORDS):
                    if not self._read():
                        break
        except Exception as error:
            self._broke(error)

    async def _beat(self) -> None:
        while True:
            interval = min(self.lease, self._peer_lease or math.inf) / _BEATS_PER_LEASE
            await self._greeted.wait(min(interval, self._heard + self.lease - time.monotonic()))
            now = time.monotonic()  # before the read, in case this very process is the one that stalls
            self._read()
            if now - self._heard >= self.lease:
                raise PeerLost(
                    f"it was silent for the whole lease of {self.lease:g} s (frozen or cut off)", silent=True
                )
            if not self._outbox:
                self.post_frame(wire.HEARTBEAT)
