"""The one port of a listener, a coordinator or a member. It admits peers and hands them to a service."""

import contextlib
import io
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping

import anyio

from .._runtime import AuthError, PeerLost, Tasks, TransportError, descriptors
from . import sockets, tls, users, wire
from .connection import Connection
from .wire import Service

log = logging.getLogger("transport")
HANDSHAKE_SECONDS = 5.0
MAX_HANDSHAKES = 512
_BURST = 32  # connections for each turn of the loop: a whole team dials its first rank at once
Handler = Callable[[Connection], Awaitable[None]]


class Server:
    """Each handler runs as a task, and its connection is closed when it returns."""

    address: str

    def __init__(self, token: bytes, lease: float, handlers: Mapping[int, Handler]) -> None:
        self._token, self._lease = token, lease
        self.handlers = dict(handlers)
        self._tickets: dict[bytes, Callable[[socket.socket], None]] = {}
        self._handshakes: dict[anyio.CancelScope, None] = {}
        self._disowned: set[Connection] = set()
        self._tasks = Tasks()
        self._sock: socket.socket | None = None
        self._spare: io.FileIO | None = None
        self._tls: tls.Files | None = None

    async def open(self, address: str) -> None:
        self._tls = tls.configured()
        self._sock, self.address = await sockets.bind(address, self._token)
        self._reserve()
        self._tasks.start(self._accept, self._sock)

    async def aclose(self) -> None:
        await self._tasks.stop()
        if self._sock:
            sockets.close(self._sock)
        if self._spare:
            self._spare.close()

    def disown(self, connection: Connection) -> None:
        """Leave a connection open after its handler returns."""
        self._disowned.add(connection)

    @contextlib.contextmanager
    def ticket(self, deliver: Callable[[socket.socket], None]) -> Iterator[bytes]:
        """A secret with which a peer may open extra connections for its link."""
        ticket = secrets.token_bytes(wire.NONCE)
        self._tickets[ticket] = deliver
        try:
            yield ticket
        finally:
            del self._tickets[ticket]

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            await anyio.wait_readable(listener)
            try:
                for _ in range(_BURST):
                    sock, peer = listener.accept()
                    self._tasks.start(self._serve, descriptors.own(sock), peer)
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError as error:
                if self._spare and descriptors.ran_out(error):
                    self._spare.close()
                    self._spare = None
                    with contextlib.suppress(OSError):
                        await self._serve(*listener.accept(), full=True)
                else:
                    log.warning("%s", sockets.explained(error, f"cannot accept on {self.address}"))
                    await anyio.sleep(0.1)  # the socket stays readable
            self._reserve()

    def _reserve(self) -> None:
        """Keep one descriptor, with which to tell a peer that there are no others."""
        with contextlib.suppress(OSError):
            self._spare = self._spare or io.FileIO(os.devnull)

    async def _serve(self, sock: socket.socket, peer: tuple[str, int], full: bool = False) -> None:
        origin = sockets.join(*peer[:2])
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(sock.close)
            try:
                sock, service = await self._admit(sockets.prepare(sock), cleanup, full)
            except (OSError, TransportError) as error:
                level = logging.INFO if isinstance(error, OSError | PeerLost) else logging.WARNING
                log.log(level, "refused %s on %s: %s", origin, self.address, error)
                return
            cleanup.pop_all()
        if service == Service.STREAM:
            return
        connection = Connection(sock, f"the peer at {origin}", self._lease)
        try:
            await self.handlers[service](connection)
        except TransportError as error:
            log.log(logging.DEBUG if isinstance(error, PeerLost) else logging.INFO, "%s", error)
        finally:
            if connection in self._disowned:
                self._disowned.remove(connection)
            else:
                await connection.aclose(self._lease)

    def _refusal(self, sock: socket.socket, full: bool) -> wire.Refusal | None:
        try:
            if not (full or self._token) and (uid := users.stranger(sock)) is not None:
                return wire.Refusal(wire.Verdict.OTHER_USER, os.geteuid(), wire.other_user(uid))
        except OSError as error:
            if not (full := descriptors.ran_out(error)):
                raise
        most = descriptors.limit()
        return (
            wire.Refusal(wire.Verdict.FULL, most, descriptors.shortage("this process", most))
            if full
            else None
        )

    async def _admit(
        self, sock: socket.socket, cleanup: contextlib.ExitStack, full: bool
    ) -> tuple[socket.socket, int]:
        if len(self._handshakes) >= MAX_HANDSHAKES:
            oldest = next(iter(self._handshakes))  # real peers finish at once, so this is not one
            del self._handshakes[oldest]
            oldest.cancel()
        with anyio.move_on_after(max(HANDSHAKE_SECONDS, self._lease)) as scope:
            self._handshakes[scope] = None
            try:
                refusal = self._refusal(sock, full)
                if self._tls:
                    await sockets.expect_tls(sock)
                    sock = cleanup.enter_context(self._tls.wrap(sock, listening=True))
                    await sockets.secure(sock)
                offered = frozenset({Service.STREAM, *self.handlers})
                service = await sockets.converse(sock, wire.answer(offered, self._token, refusal))
                if service == Service.STREAM:
                    deliver = self._tickets.get(await sockets.read(sock, wire.NONCE))
                    if deliver is None:
                        raise PeerLost("its ticket is unknown")
                    sock.sendall(b"\1")
                    deliver(sock)
                return sock, service
            except AuthError:
                await sockets.let_go(sock)
                raise
            finally:
                self._handshakes.pop(scope, None)
        raise PeerLost("it did not finish the handshake in time")
