"""One-way byte streams that never block, so that a channel can use them on its caller's thread."""

import abc
import contextlib
import select
import socket
import ssl
from collections.abc import Sequence

from .._runtime import PeerLost

STEP = 1 << 20  # about the most that one call moves
_MAX_VIEWS = 1024  # what one system call takes
_LOCAL_BUFFER = 2 << 20
Bytes = bytes | bytearray | memoryview


class Pipe(abc.ABC):
    """One end of a stream, for one thread at a time. A call returns how many bytes it moved, which may be 0."""

    fallible: bool
    """Whether bytes may be damaged on the way, and so need a checksum."""
    event: int
    """After a call that moved nothing, what to wait for on `fileno`: `POLLIN` or `POLLOUT`."""

    @abc.abstractmethod
    def write(self, views: Sequence[Bytes]) -> int: ...

    @abc.abstractmethod
    def read_into(self, views: Sequence[memoryview]) -> int: ...

    @abc.abstractmethod
    def read(self, most: int) -> Bytes:
        """What has arrived, if anything. Valid until the next call."""

    @abc.abstractmethod
    def fileno(self) -> int: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class SocketPipe(Pipe):
    """A non-blocking TCP connection, with or without TLS."""

    fallible = True

    def __init__(self, sock: socket.socket, *, sending: bool) -> None:
        self.event = select.POLLOUT if sending else select.POLLIN
        self._sock = sock
        self._vectored = not isinstance(sock, ssl.SSLSocket)
        sock.setblocking(False)
        tune_if_local(sock)

    def write(self, views: Sequence[Bytes]) -> int:
        try:
            return self._sock.sendmsg(views[:_MAX_VIEWS]) if self._vectored else self._sock.send(views[0])
        except BlockingIOError:
            return 0

    def read_into(self, views: Sequence[memoryview]) -> int:
        try:
            if self._vectored:
                moved = self._sock.recvmsg_into(views[:_MAX_VIEWS])[0]
            else:
                moved = self._sock.recv_into(views[0], len(views[0]))
        except BlockingIOError:
            return 0
        if not moved:
            raise PeerLost("its connection closed")
        return moved

    def read(self, most: int) -> Bytes:
        try:
            data = self._sock.recv(most)
        except BlockingIOError:
            return b""
        if not data:
            raise PeerLost("its connection closed")
        return data

    def fileno(self) -> int:
        return self._sock.fileno()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)  # a forked child may hold a copy of the descriptor
        self._sock.close()


def tune_if_local(sock: socket.socket) -> None:
    """With no network between the ends, pacing only costs time, and short queues keep the bytes in the cache."""
    with contextlib.suppress(OSError):
        if sock.getsockname()[0] != sock.getpeername()[0]:
            return
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    with contextlib.suppress(OSError), open("/proc/sys/net/core/wmem_max") as most:
        if int(most.read()) >= _LOCAL_BUFFER:  # or the kernel would give less than it does unasked
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_BUFFER)
