"""Scattered parts of one buffer, read as one run of bytes."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]
_UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class RangeTable:
    """Rows of (offset, length, stride, count): `count` ranges of `length` bytes, `stride` bytes apart.

    The run is all of those ranges end to end, in the order of the rows. Neighbours are merged.
    An *offset* is a place in the buffer, and a *position* is a place in the run.
    """

    def __init__(self, rows: ArrayLike) -> None:
        self.rows = _merged(np.array(rows, np.int64).reshape(-1, 4))
        self.starts = np.concatenate([[0], np.cumsum(self.rows[:, 1] * self.rows[:, 3])])
        self.nbytes = int(self.starts[-1])

    @classmethod
    def flat(cls, start: int, stop: int) -> "RangeTable":
        return cls([start, stop - start, 0, 1])

    @property
    def alignment(self) -> int:
        """The largest of 1, 2, 4 and 8 that divides every offset, length and stride."""
        bits = int(np.bitwise_or.reduce(self.rows[:, :3], axis=None)) | 8
        return bits & -bits

    def extents(self) -> tuple[Integers, Integers]:
        """The offset at which each row begins, and the one at which it ends."""
        offset, length, stride, count = self.rows.T
        return offset, offset + (count - 1) * stride + length

    def cut(self, *spans: tuple[int, int]) -> "RangeTable":
        """The parts of the run from each start to each stop."""
        parts = []
        for start, stop in spans:
            first = int(self.starts.searchsorted(start, "right")) - 1
            last = int(self.starts.searchsorted(stop)) - 1
            parts += [self._trimmed(first, start, stop), self.rows[first + 1 : last]]
            if last > first:
                parts.append(self._trimmed(last, start, stop))
        return RangeTable(np.concatenate(parts) if parts else [])

    def views(self, memory: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
        """The run as tensors over a uint8 buffer, each with its position. Alike rows at even steps are one."""
        unit = self.alignment  # wide elements make short ranges faster to copy
        wide = memory[: memory.nbytes - memory.nbytes % unit].view(_UNITS[unit])
        rows, base = self.rows // [unit, unit, unit, 1], int(wide.storage_offset())
        steps = np.diff(rows[:, 0], append=0)
        joined = (rows[1:, 1:] == rows[:-1, 1:]).all(axis=1) & (steps[:-1] > 0)  # each to the next
        joined[1:] &= ~joined[:-1] | (steps[1:-1] == steps[:-2])
        firsts = np.flatnonzero(np.append(True, ~joined))
        table = np.column_stack(
            [self.starts[firsts], np.diff(firsts, append=len(rows)), steps[firsts], rows[firsts]]
        )
        return [
            (position, wide.as_strided((many, count, length), (max(step, 0), stride, 1), base + offset))
            for position, many, step, offset, length, stride, count in table.tolist()
        ]

    def locate(self, offsets: Integers) -> tuple[Integers, Integers]:
        """Those of the sorted offsets that lie in the run, in its order, and their positions."""
        low, high = self.extents()
        rows, found = _pairs(offsets.searchsorted(low), offsets.searchsorted(high))
        offsets = offsets[found]
        if (self.rows[:, 3] == 1).all():
            return offsets, offsets + (self.starts[:-1] - low)[rows]
        length = self.rows[:, 1][rows]
        line, column = np.divmod(offsets - low[rows], self.rows[:, 2][rows])
        inside = column < length
        return offsets[inside], (self.starts[rows] + line * length + column)[inside]

    def locate_spans(self, spans: Integers) -> Integers:
        """The spans of the run that lie in these sorted, disjoint (start, stop) spans of the buffer."""
        low, high = self.extents()
        rows, found = _pairs(spans[:, 1].searchsorted(low, "right"), spans[:, 0].searchsorted(high))
        low, high, (_, length, stride, _) = low[rows, None], high[rows, None], self.rows[rows].T[..., None]
        line, column = np.divmod(spans[found].clip(low, high) - low, stride)
        start, stop = (self.starts[rows, None] + line * length + np.minimum(column, length)).T
        merged = RangeTable(np.stack([start, stop - start, start, np.ones_like(start)], axis=1))
        return np.stack(merged.extents(), axis=1)

    def _trimmed(self, row: int, start: int, stop: int) -> Integers:
        """What a span has of one row: the end of a range, whole ranges, and the start of a range."""
        offset, length, stride, count = self.rows[row].tolist()
        origin, rows = int(self.starts[row]), []
        start, stop = max(start - origin, 0), min(stop - origin, length * count)
        while start < stop:
            line, column = divmod(start, length)
            lines = 0 if column else (stop - start) // length
            size = length if lines else min(length - column, stop - start)
            rows.append((offset + line * stride + column, size, stride, lines or 1))
            start += size * (lines or 1)
        return np.array(rows, np.int64).reshape(-1, 4)


def _pairs(firsts: Integers, stops: Integers) -> tuple[Integers, Integers]:
    """Every (i, j) with firsts[i] <= j < stops[i], as two arrays."""
    counts = np.maximum(stops - firsts, 0)
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) + np.repeat(firsts - np.cumsum(counts) + counts, counts)


def _merged(rows: Integers) -> Integers:
    rows = rows[rows[:, 1] * rows[:, 3] > 0]
    if not len(rows):
        return rows
    offset, length, stride, count = rows.T
    flat = (count == 1) | (stride == length)
    length[flat] *= count[flat]
    stride[flat], count[flat] = length[flat], 1
    alike = (flat[1:] & flat[:-1]) | ((length[1:] == length[:-1]) & (stride[1:] == stride[:-1]))
    follows = alike & (offset[1:] == (offset + stride * count)[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    merged, flat = rows[firsts], flat[firsts]
    merged[flat, 1] = merged[flat, 2] = np.add.reduceat(length, firsts)[flat]
    merged[~flat, 3] = np.add.reduceat(count, firsts)[~flat]
    return merged
