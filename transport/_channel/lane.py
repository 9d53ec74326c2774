"""A channel's lane: the pipe that carries every message's header, and the payloads of the small ones.

Nothing here blocks, so any thread may take the next step, under its end's lock.
"""

from collections.abc import Sequence
from typing import TypeVar

import xxhash

from .._link import Link, wire
from .._runtime import ProtocolError, host_view
from ..backends import Pipe
from .forms import Form

Bytes = bytes | bytearray | memoryview
_B = TypeVar("_B", memoryview, Bytes)
_READ_AHEAD = 32 << 10  # more than a TLS record
_TINY, _SMALL = 16 << 10, 64 << 10
_MOST, _MOST_TENSORS = 64 << 20, 1 << 14  # more would hold up the caller's loop, or the heartbeats


def inline_bytes(link: Link) -> int:
    """The largest payload for the lane. A backend that was asked for by name is never gone round."""
    return max(link.backend.inline_bytes, 0 if link.settings.backends else _SMALL)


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


class LaneReader:
    """The receiver's end of a lane."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self.moved = 0
        self._buffer = bytearray()

    def frame(self) -> bytearray | None:
        """The next frame's body, once it has arrived."""
        while (body := wire.cut(self._buffer)) is None:
            if not (data := self._pipe.read(_READ_AHEAD)):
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
            moved = self._pipe.read_into(views)
            self.moved += moved
        skip(views, moved)
        return moved


def skip(views: list[_B], count: int) -> None:
    """Take the first `count` bytes off the list."""
    for index, size in enumerate(map(len, views)):
        if count < size:
            views[: index + 1] = [memoryview(views[index])[count:]]
            return
        count -= size
    views.clear()
