"""Tensors as one run of bytes, which a backend cuts into chunks of the size that suits it."""

import bisect
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from .._runtime import (
    Buffer,
    Copies,
    RangeTable,
    fault_point,
    flat_range,
    host_view,
    is_lazy,
    move,
    offsets,
    typed,
)

_MAX_VIEWS = 64  # past this, packing beats a vectored call
_FEW_RANGES = 24  # past this, one prepared copy beats a call for each range
_SLOTS = 8  # the most buffers that a backend takes turns with


class Payload:
    """The elements of each tensor in row-major order, aligned to their size.

    Both ends see the same bytes whatever their strides and devices.
    """

    buffer: Buffer | None = None
    """The one buffer that holds all of the bytes, if there is one."""
    ranges: NDArray[np.int64] | None = None
    """Where they lie in it, in order and without padding: rows of (offset, length, stride, count)."""
    table: RangeTable
    """The same, for a payload that was made by `of`."""
    grain = 0
    """If not 0, chunks should have this many bytes, to save calls. Equal at both ends."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if tensor.nbytes]
        self._sizes = [tensor.nbytes for tensor in self._tensors]
        itemsizes = [tensor.itemsize for tensor in self._tensors]
        self._starts, self.nbytes = offsets(zip(self._sizes, itemsizes, strict=True))
        self._addresses = [
            t.data_ptr() if t.is_cpu and t.is_contiguous() and not is_lazy(t) else 0 for t in self._tensors
        ]
        self._chunks: dict[int, list[Chunk]] = {}

    @staticmethod
    def of(buffer: Buffer, table: RangeTable) -> "Payload":
        """Ranges of a buffer. Keep it: after its first use, each chunk takes one call to pack or unpack."""
        return _Ranges(buffer, table)

    def chunks(self, size: int) -> "list[Chunk]":
        """Consecutive chunks of `size` bytes, a multiple of 16; the last may be shorter."""
        if size <= 0 or size % 16:
            raise ValueError(f"a chunk size must be a positive multiple of 16, not {size}")
        if size not in self._chunks:
            self._chunks[size] = [
                self._cut(at, min(at + size, self.nbytes)) for at in range(0, self.nbytes, size)
            ]
        return self._chunks[size]

    def _cut(self, start: int, stop: int) -> "Chunk":
        chunk = Chunk(start, stop - start, self._tensors)
        for index in range(
            bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            origin = self._starts[index]
            low, high = max(origin, start), min(origin + self._sizes[index], stop)
            if low >= high:
                continue
            if address := self._addresses[index]:
                chunk._dense.append((low - start, address + low - origin, high - low))
                continue
            tensor = self._tensors[index]
            for view in flat_range(
                tensor, (low - origin) // tensor.itemsize, (high - origin) // tensor.itemsize
            ):
                chunk._other.append((low - start, view))
                low += view.nbytes
        return chunk

    def arrived(self) -> int:
        """How many bytes from the start a backend has marked as done. The marks are cleared."""
        arrived = 0
        for chunks in self._chunks.values():
            arrived = max(arrived, next((c.offset for c in chunks if not c.done), self.nbytes))
            for chunk in chunks:
                chunk.done = False
        return arrived


class Chunk:
    """A range of a payload.

    A receiving backend sets `done` once the bytes are in place and checked, so that a transfer that is
    cut off need not fetch them again.
    """

    def __init__(self, offset: int, nbytes: int, owners: list[torch.Tensor]) -> None:
        self.offset, self.nbytes = offset, nbytes
        self.done = False
        self._owners = owners  # keeps the addresses valid
        self._dense: list[tuple[int, int, int]] = []  # contiguous host memory: place, address, length
        self._other: list[tuple[int, torch.Tensor]] = []

    def host_ranges(self, most: int) -> list[tuple[int, int]] | None:
        """The addresses and lengths of the chunk's own memory, if it is at most so many host ranges."""
        if len(self._dense) > most or sum(size for _, _, size in self._dense) != self.nbytes:
            return None
        return [(address, size) for _, address, size in self._dense]

    def host_views(self) -> list[memoryview] | None:
        """The chunk's own memory, if it is a few contiguous host ranges. Otherwise pack or unpack it."""
        fault_point("chunk.moving", self)
        ranges = self.host_ranges(_MAX_VIEWS)
        return [host_view(address, size) for address, size in ranges] if ranges else None

    def flat(self) -> torch.Tensor | None:
        """The chunk's own memory as a uint8 tensor, if it is one contiguous range on any device."""
        if len(self._dense) + len(self._other) != 1:
            return None
        if views := self.host_views():
            return torch.frombuffer(views[0], dtype=torch.uint8)
        for _, view in self._other:
            if view.nbytes == self.nbytes and view.is_contiguous() and not is_lazy(view):
                return view.detach().as_strided((view.numel(),), (1,)).view(torch.uint8)
        return None

    def pack(self, buffer: torch.Tensor) -> None:
        """Copy the chunk to the start of a uint8 buffer on any device. Complete on return."""
        fault_point("chunk.pack", self)
        if buffer.is_cpu:
            base = self._base(buffer)
            for place, address, size in self._dense:
                move(base + place, address, size)
        if pairs := self._pairs(buffer):
            Copies(pairs).run()

    def unpack(self, buffer: torch.Tensor) -> None:
        """Fill the chunk from the start of a uint8 buffer on any device. Complete on return."""
        fault_point("chunk.unpack", self)
        if buffer.is_cpu:
            base = self._base(buffer)
            for place, address, size in self._dense:
                move(address, base + place, size)
        if pairs := self._pairs(buffer):
            Copies((view, packed) for packed, view in pairs).run()

    def _base(self, buffer: torch.Tensor) -> int:
        if buffer.nbytes < self.nbytes or not buffer.is_contiguous():
            raise ValueError(f"a chunk of {self.nbytes} bytes needs a contiguous buffer at least that large")
        return buffer.data_ptr()

    def _pairs(self, buffer: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each part that a plain memory copy cannot move, after its place in the buffer."""
        parts = self._other
        if not buffer.is_cpu:
            parts = parts + [
                (place, torch.frombuffer(host_view(address, size), dtype=torch.uint8))
                for place, address, size in self._dense
            ]
        return [(typed(buffer, place, view.dtype, view.shape), view) for place, view in parts]


class _Ranges(Payload):
    def __init__(self, buffer: Buffer, table: RangeTable) -> None:
        self.buffer, self.ranges, self.nbytes = buffer, table.rows, table.nbytes
        self._memory, self.table = buffer.tensor, table
        self._chunks = {}

    def _cut(self, start: int, stop: int) -> Chunk:
        return _PreparedChunk(start, self._memory, self.table.cut((start, stop)))


class _PreparedChunk(Chunk):
    def __init__(self, offset: int, memory: torch.Tensor, table: RangeTable) -> None:
        super().__init__(offset, table.nbytes, [memory])
        self._copies: dict[tuple[int, bool], Copies] = {}  # each keeps its buffer's address from being reused
        if memory.is_cpu and len(table.rows) <= _FEW_RANGES and (table.rows[:, 3] == 1).all():
            places = zip(table.starts.tolist(), table.rows.tolist(), strict=False)
            self._dense = [(place, memory.data_ptr() + row[0], row[1]) for place, row in places]
        else:
            self._other = table.views(memory)

    def pack(self, buffer: torch.Tensor) -> None:
        self._copy(buffer, packing=True)

    def unpack(self, buffer: torch.Tensor) -> None:
        self._copy(buffer, packing=False)

    def _copy(self, buffer: torch.Tensor, *, packing: bool) -> None:
        if self._dense and buffer.is_cpu:
            return super().pack(buffer) if packing else super().unpack(buffer)
        if (key := (self._base(buffer), packing)) not in self._copies:
            if len(self._copies) >= _SLOTS:
                self._copies.clear()
            self._copies[key] = Copies(pair if packing else pair[::-1] for pair in self._pairs(buffer))
        return self._copies[key].run()
