"""A route, compiled: the pieces that a reader takes from a holder, end to end, and where those bytes lie.

Only compiling takes a step for each piece. From then on, both ends deal in batches: spans of pieces.
"""

import bisect
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from transport._runtime import Buffer, RangeTable
from transport.backends import Payload

from .._layout import Box, Piece, ShardLayout
from .protocol import Spans
from .shard_buffer import places

_Row = tuple[int, int, int, int]


class Batches:
    """Payloads for spans of a route whose bytes lie in one buffer. Each is prepared once."""

    def __init__(self, buffer: Buffer, table: RangeTable) -> None:
        self.buffer, self.table = buffer, table
        self._payloads: dict[tuple[tuple[int, int], ...], Payload] = {}
        self._nbytes = 0

    def payload(self, *spans: tuple[int, int]) -> Payload:
        if spans not in self._payloads:
            if self._nbytes > 3 * self.table.nbytes:  # the batches have changed a few times
                self._payloads, self._nbytes = {}, 0
            self._payloads[spans] = Payload.of(self.buffer, self.table.cut(*spans))
            self._nbytes += self._payloads[spans].nbytes
        return self._payloads[spans]


class Scratch:
    """Memory that one thread at a time packs into. It stays where it is, so that copies can be prepared."""

    def __init__(self) -> None:
        self._buffers: dict[torch.device, Buffer] = {}

    def take(self, nbytes: int, device: torch.device) -> Buffer:
        if device not in self._buffers or len(self._buffers[device].tensor) < nbytes:
            self._buffers[device] = Buffer(1 << (nbytes - 1).bit_length(), device)
        return self._buffers[device]


class Within(NamedTuple):
    """One route's pieces in the staging of another."""

    indices: NDArray[np.int64]  # for each piece, the one there that contains it, or -1
    table: RangeTable


class Wanted:
    """The pieces that a reader asks for, version after version. Make it on a worker."""

    def __init__(self, pieces: list[Piece], layout: ShardLayout) -> None:
        self.pieces, self.layout = pieces, layout
        self.digest = xxhash.xxh3_128_digest(layout.digest + msgspec.msgpack.encode(pieces))
        self.itemsizes, sizes = [], []
        for piece in pieces:
            entry = layout.entries.get(piece.name)
            if not (
                entry and 0 <= piece.shard < len(entry.boxes) and entry.boxes[piece.shard].contains(piece.box)
            ):
                raise ValueError(f"it asked for a part of {piece.name!r} that is not held here")
            self.itemsizes.append(entry.itemsize)
            sizes.append(piece.box.numel * entry.itemsize)
        self.sizes = np.array(sizes, np.int64)
        self.starts = [0, *itertools.accumulate(sizes)]
        self.nbytes = self.starts[-1]
        self.scratch = Scratch()
        self._batches: weakref.WeakKeyDictionary[object, Batches] = weakref.WeakKeyDictionary()
        self._within: dict[bytes, Within] = {}

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """The bytes of these pieces."""
        return self.starts[start], self.starts[stop]

    def count(self, selection: Spans) -> int:
        """How many bytes these spans of pieces have."""
        return sum(self.starts[stop] - self.starts[start] for start, stop in selection)

    def reach(self, start: int, nbytes: int) -> int:
        """The end of the pieces from `start` that fit in so many bytes."""
        return bisect.bisect_right(self.starts, self.starts[start] + nbytes) - 1

    def batches(self, owner: object, buffer: Buffer, table: RangeTable) -> Batches:
        """Kept for as long as the buffer's owner lives."""
        if owner not in self._batches:
            self._batches[owner] = Batches(buffer, table)
        return self._batches[owner]

    @functools.cached_property
    def table(self) -> RangeTable:
        """Where the bytes lie in a snapshot of the holder."""
        offsets = places(self.layout).offsets
        entries = (self.layout.entries[piece.name] for piece in self.pieces)
        return self._table(
            (offsets[entry.alias_of or entry.name][piece.shard], entry.boxes[piece.shard])
            for piece, entry in zip(self.pieces, entries, strict=True)
        )

    def knows(self, other: "Wanted") -> bool:
        """Whether `within` has its answer ready."""
        return other.digest == self.digest or other.digest in self._within

    def within(self, other: "Wanted") -> Within:
        if other.digest == self.digest:
            return self._itself
        if other.digest not in self._within:
            by_tile: dict[tuple[str, int, int], list[int]] = {}
            for index, piece in enumerate(other.pieces):
                by_tile.setdefault((piece.name, piece.shard, piece.tile), []).append(index)
            indices = []
            for piece in self.pieces:
                near = by_tile.get((piece.name, piece.shard, piece.tile), ())
                indices.append(next((i for i in near if other.pieces[i].box.contains(piece.box)), -1))
            table = self._table(
                (0, piece.box) if index < 0 else (other.starts[index], other.pieces[index].box)
                for piece, index in zip(self.pieces, indices, strict=True)
            )
            self._within[other.digest] = Within(np.array(indices), table)
        return self._within[other.digest]

    @functools.cached_property
    def _itself(self) -> Within:
        return Within(np.arange(len(self.pieces)), RangeTable.flat(0, self.nbytes))

    def _table(self, containers: Iterable[tuple[int, Box]]) -> RangeTable:
        """For each piece, the offset and the box of a contiguous tensor that contains it."""
        rows_of = functools.cache(_rows)
        return RangeTable(
            [
                (base + offset, length, stride, count)
                for piece, itemsize, (base, box) in zip(self.pieces, self.itemsizes, containers, strict=True)
                for offset, length, stride, count in rows_of(piece.box, box, itemsize)
            ]
        )


def _rows(part: Box, whole: Box, itemsize: int) -> Sequence[_Row]:
    """The ranges of a part of a contiguous tensor, in row-major order."""
    offset, stride, dims = 0, itemsize, [[itemsize, 1]]  # sizes and strides in bytes, innermost first
    for start, size, origin, extent in list(
        zip(part.offset, part.shape, whole.offset, whole.shape, strict=True)
    )[::-1]:
        offset += (start - origin) * stride
        if stride == dims[-1][0] * dims[-1][1]:
            dims[-1][0] *= size
        elif size != 1:
            dims.append([size, stride])
        stride *= extent
    (length, _), (count, stride), *outer = dims if len(dims) > 1 else [*dims, [1, 0]]
    shifts = itertools.product(*(range(0, size * step, step) for size, step in reversed(outer)))
    return [(offset + sum(shift), length, stride, count) for shift in shifts]


def spans(chosen: NDArray[np.bool_]) -> Spans:
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def in_order(selection: Spans, start: int, stop: int) -> bool:
    """Whether a peer's spans are sorted, disjoint, not empty, and within these bounds."""
    edges = [start, *itertools.chain.from_iterable(selection), stop]
    return edges == sorted(edges) and all(low < high for low, high in selection)
