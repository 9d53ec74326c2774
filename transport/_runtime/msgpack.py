"""Decoding MessagePack that came from another process."""

import sys
from typing import TypeVar

import msgspec

from .errors import ProtocolError

T = TypeVar("T")
MAX_DEPTH = 10_000  # fits a thread's stack many times over
# By first byte: the size of the field that holds a length, and the bytes that follow besides that length.
_SIZED = {
    **{0xC4 + i: (1 << i, 0) for i in range(3)},  # bin
    **{0xC7 + i: (1 << i, 1) for i in range(3)},  # ext
    **{0xD9 + i: (1 << i, 0) for i in range(3)},  # str
    **{0xA0 + i: (0, i) for i in range(32)},  # fixstr
    **{0xCA + i: (0, size) for i, size in enumerate((4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17))},
}


def decode(decoder: msgspec.msgpack.Decoder[T], data: bytes | bytearray) -> T:
    """Raises `ValueError`, whatever is wrong with the data."""
    try:
        # msgspec recurses in C, even through fields that it skips, and only the recursion limit stops it.
        if len(data) > MAX_DEPTH and sys.getrecursionlimit() > MAX_DEPTH and deeper_than(MAX_DEPTH, data):
            raise RecursionError
        return decoder.decode(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except MemoryError:
        raise ValueError("it unpacks to more than this process has memory for") from None
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise ValueError(str(error)) from None


def deeper_than(limit: int, data: bytes | bytearray) -> bool:
    """Whether the first value has more than `limit` arrays and maps inside one another."""
    at, left, outer = 0, 1, list[int]()
    while at < len(data) and left:
        first, at, left = data[at], at + 1, left - 1
        if first in _SIZED:
            width, more = _SIZED[first]
            at += width + more + int.from_bytes(data[at : at + width])
        elif 0x80 <= first <= 0x9F or 0xDC <= first <= 0xDF:
            if len(outer) == limit:
                return True
            outer.append(left)
            width = 0 if first < 0xDC else 4 if first & 1 else 2
            count = int.from_bytes(data[at : at + width]) if width else first & 0xF
            at, left = at + width, count * (2 if first < 0x90 or first >= 0xDE else 1)
        while outer and not left:
            left = outer.pop()
    return False


def from_peer(decoder: msgspec.msgpack.Decoder[T], data: bytes | bytearray) -> T:
    """As `decode`, but raises `ProtocolError`."""
    try:
        return decode(decoder, data)
    except ValueError as error:
        raise ProtocolError(f"it sent a malformed message: {error}") from None
