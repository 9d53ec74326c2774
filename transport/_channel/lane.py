"""A channel's lane: the pipe that carries every message's header, and the payloads of the small ones.

Nothing here blocks, so any thread may take the next step, under its end's lock.
"""

import socket
from collections.abc import Sequence
from typing import TypeVar

import anyio
import xxhash

from .._link import Link, Server, Service, Settings, sockets, wire
from .._runtime import ProtocolError, Signal, host_view
from ..backends import Pipe, SocketPipe
from . import protocol
from .forms import Form

Bytes = bytes | bytearray | memoryview
_B = TypeVar("_B", memoryview, Bytes)
_READ_AHEAD = 32 << 10  # more than a TLS record
_TINY, _SMALL = 16 << 10, 64 << 10
_MOST, _MOST_TENSORS = 64 << 20, 1 << 14  # more would hold up the caller's loop, or the heartbeats


async def dial(link: Link, address: str, settings: Settings) -> Pipe:
    if pipe := await link.run(link.backend.pipe):
        return pipe
    peer, ticket = link.control.peer, await link.control.receive(protocol.tickets)
    sock = await sockets.dial(address, Service.STREAM, settings.token, settings.lease, peer)
    try:
        with anyio.fail_after(settings.lease):
            sock.sendall(ticket.ticket)
            await sockets.read(sock, 1)
    except BaseException as error:
        sock.close()
        if isinstance(error, OSError):
            raise sockets.explained(error, f"lost {peer} while opening a channel") from None
        raise
    return SocketPipe(sock, sending=True)


async def accept(link: Link, server: Server) -> Pipe:
    if pipe := await link.run(link.backend.pipe):
        return pipe
    arrived: list[socket.socket] = []
    changed = Signal()

    def deliver(sock: socket.socket) -> None:
        arrived.append(sock)
        changed.notify()

    try:
        with server.ticket(deliver) as ticket:
            link.control.on_end(changed.notify)
            link.control.post(protocol.LaneTicket(ticket))
            await changed.until(lambda: arrived or link.control.error)
        link.control.check()
        return SocketPipe(arrived.pop(), sending=False)
    finally:
        for sock in arrived:
            sock.close()


def inline_bytes(link: Link, settings: Settings) -> int:
    """The largest payload for the lane. A backend that was asked for by name is never gone round."""
    return max(link.backend.inline_bytes, 0 if settings.backends else _SMALL)


def fits(form: Form, limit: int) -> bool:
    """A message of many tiny tensors may be larger: a backend would only add to the work for each."""
    count, nbytes = len(form.sizes), form.nbytes
    return count <= _MOST_TENSORS and (nbytes <= limit or nbytes <= min(16 * limit, _TINY * count, _MOST))


def views_of(addresses: Sequence[int], sizes: Sequence[int]) -> list[memoryview]:
    return list(filter(None, map(host_view, addresses, sizes)))


def checksum(views: Sequence[Bytes]) -> int:
    state = xxhash.xxh3_64()
    for view in views:
        state.update(view)
    return state.intdigest()


def verify(views: Sequence[Bytes], claimed: int) -> None:
    if checksum(views) != claimed:
        raise ProtocolError("the checksum of a message is wrong: it was damaged")


class LaneWriter:
    """The sender's end of a lane."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self.unsent: list[Bytes] = []
        """What is left of the last message."""
        self.moved = 0

    def push(self) -> int:
        moved = self.pipe.write(self.unsent)
        self.moved += moved
        _skip(self.unsent, moved)
        return moved

    def detach(self) -> None:
        """Go on from a copy, so that the tensors may change."""
        if self.unsent:
            self.unsent = [memoryview(b"".join(self.unsent))]


class LaneReader:
    """The receiver's end of a lane."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self.moved = 0
        self._buffer = bytearray()

    def frame(self) -> bytearray | None:
        """The next frame's body, once it has arrived."""
        while (body := wire.cut(self._buffer)) is None:
            if not (data := self.pipe.read(_READ_AHEAD)):
                return None
            self.moved += len(data)
            self._buffer += data
        return body

    def fill(self, views: list[memoryview]) -> int:
        """Write the next bytes to `views`, and take the part that is filled off the list."""
        if self._buffer:
            buffer, moved = self._buffer, 0
            for view in views:
                if (end := moved + len(view)) > len(buffer):
                    view[: len(buffer) - moved], moved = buffer[moved:], len(buffer)
                    break
                view[:], moved = buffer[moved:end], end
            del buffer[:moved]
        else:
            moved = self.pipe.read_into(views)
            self.moved += moved
        _skip(views, moved)
        return moved


def skipped(views: list[memoryview], count: int) -> list[memoryview]:
    _skip(rest := list(views), count)
    return rest


def _skip(views: list[_B], count: int) -> None:
    for index, size in enumerate(map(len, views)):
        if count < size:
            views[: index + 1] = [memoryview(views[index])[count:]]
            return
        count -= size
    views.clear()
