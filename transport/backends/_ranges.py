"""What a one-sided read moves: byte ranges of the peer's buffer, and their places in one of ours."""

import numpy as np
from numpy.typing import NDArray

from .._runtime import ProtocolError

Table = NDArray[np.int64]  # rows of (offset, length, stride, count), as in `Payload.ranges`


class Ranges:
    """Range i is `lengths[i]` bytes, from offset `sources[i]` of the peer's buffer to `targets[i]` of ours.

    All lie within both buffers. A read that is repeated gets the same object again, so a backend can keep
    what it has prepared in a `WeakKeyDictionary`.
    """

    def __init__(self, sources: Table, targets: Table, lengths: Table) -> None:
        self.sources, self.targets, self.lengths = sources, targets, lengths

    def __len__(self) -> int:
        return len(self.lengths)


class Run:
    """A table of strided ranges, laid end to end from byte `start` of a payload."""

    def __init__(self, table: Table, start: int = 0) -> None:
        offset, length, stride, count = table.T
        turn = np.arange(count.sum()) - np.repeat(np.cumsum(count) - count, count)
        lengths = np.repeat(length, count)
        self._offsets = np.repeat(offset, count) + turn * np.repeat(stride, count)
        self._starts = start + np.cumsum(lengths) - lengths

    def edges(self, start: int, stop: int) -> Table:
        """Where a range begins between these bytes of the payload."""
        first, last = np.searchsorted(self._starts, [start, stop])
        found: Table = self._starts[first:last]
        return found

    def offsets(self, places: Table) -> Table:
        """Where these bytes of the payload lie in the buffer."""
        index = np.searchsorted(self._starts, places, side="right") - 1
        found: Table = self._offsets[index] + places - self._starts[index]
        return found


def span(offset: int, nbytes: int) -> Table:
    return np.array([[offset, nbytes, nbytes, 1]], dtype=np.int64)


def paired(source: Run, target: Run, start: int, stop: int) -> Ranges:
    """Bytes `start` to `stop` of a payload, cut wherever either side is."""
    edges = np.unique(np.concatenate([[start], source.edges(start, stop), target.edges(start, stop)]))
    return Ranges(source.offsets(edges), target.offsets(edges), np.diff(edges, append=stop))


def checked(rows: bytes, nbytes: int, buffer_nbytes: int) -> Table:
    """A peer's table, which must hold `nbytes` in all and stay inside its buffer."""
    if not rows or len(rows) % 32:
        raise ProtocolError("it offered a malformed list of ranges")
    table = np.frombuffer(rows, dtype=np.int64).reshape(-1, 4)
    offset, length, stride, count = table.T.astype(np.float64)  # which cannot overflow
    outside = (offset < 0) | (length < 1) | (stride < 0) | (count < 1)
    outside |= offset + (count - 1) * stride + length > buffer_nbytes
    if outside.any():
        offset, length, stride, count = table[outside.argmax()]
        raise ProtocolError(
            f"it offered a range outside its registered buffer of {buffer_nbytes} bytes: "
            f"{count} x {length} bytes from offset {offset}, {stride} apart"
        )
    if (offered := int((length * count).sum())) != nbytes:
        raise ProtocolError(f"its ranges hold {offered} bytes, where {nbytes} were announced")
    return table
