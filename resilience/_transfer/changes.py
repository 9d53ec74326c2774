"""A snapshot as a source: dense, or as what has changed since a version that the reader has.

Each snapshot is compared with the one before it once, for all readers, as flat bytes. A delta carries new
values, so the union of the positions of several steps serves a reader that skipped some.
"""

import collections
import functools
import math
import os
import threading
from collections.abc import Sequence

import numpy as np
import torch

from transport._runtime import (
    Buffer,
    Checksum,
    RangeTable,
    current,
    fault_point,
    give_back,
    host_view,
    in_thread,
)
from transport._runtime.cuda import streams
from transport.backends import Payload

from .._layout import ShardLayout
from .._membership import Stamp
from . import delta as _delta
from .protocol import Patch, Spans
from .shard_buffer import ShardBuffer
from .snapshot_refs import Basis, Delta, Lendable, Loan, PackedBatch
from .wanted import Scratch, Wanted

_TILE = 16 << 20  # bytes that are compared at a time
_STEPS = 8
_HISTORY_BYTES = 64 << 20  # or a sixteenth of the shard, if that is more
_THREADS = max(1, min(8, (os.cpu_count() or 1) // 4))  # besides those that send, which scan too
_HASHED_ON_HOST, _HASHED_ON_GPU = 2 << 20, 64 << 20  # bytes at a time


class ChangeScan:
    """Where one snapshot differs from the one before it, tile by tile."""

    def __init__(self, old: Buffer, new: Buffer, unit: int, base: int) -> None:
        self.base, self.unit = base, unit
        self.nbytes = 0
        self._buffers: tuple[Buffer, Buffer] | None = (old, new)
        if old.tensor.device != new.tensor.device:  # one had no room on the GPU
            self.give_up()
        self._found: dict[int, _delta.Differences] = {}
        self._claims = [threading.Lock() for _ in range(0, len(new.tensor), _TILE)]

    def changes(self, start: int, stop: int) -> _delta.Differences:
        """Those in the tiles that these bytes touch. Whoever needs a tile first scans it."""
        tiles = range(start // _TILE, -(-stop // _TILE))
        for wait in False, True:
            for tile in tiles:
                self._scan(tile, wait=wait)
        found = [
            self._found.get(tile) or _shifted(_delta.Differences.everything(_TILE), tile * _TILE)
            for tile in tiles
        ]
        return (
            found[0]
            if len(found) == 1
            else _delta.Differences(*map(np.concatenate, zip(*found, strict=True)))
        )

    def give_up(self) -> None:
        self._buffers = None

    async def scan(self, loans: Sequence[Loan]) -> None:
        """Scan every tile in the background, so that the older snapshot is free again soon."""
        workers = current().workers

        def sweep(wait: bool = False) -> None:
            for tile in range(len(self._claims)):
                self._scan(tile, wait=wait)

        def scan() -> None:
            workers.together([sweep] * _THREADS, self.give_up)
            sweep(wait=True)  # a reader may be in the middle of one

        try:
            await in_thread(scan, self.give_up)
        finally:
            self.give_up()
            for loan in loans:
                loan.end(clean=True)

    def _scan(self, tile: int, *, wait: bool) -> None:
        if tile not in self._found and self._claims[tile].acquire(blocking=wait):
            try:
                if tile not in self._found and (buffers := self._buffers):
                    old, new = (buffer.tensor[tile * _TILE :][:_TILE] for buffer in buffers)
                    self._found[tile] = found = _shifted(_delta.changed(old, new, self.unit), tile * _TILE)
                    self.nbytes += found.offsets.nbytes
            finally:
                self._claims[tile].release()


class Frozen(Lendable):
    """A snapshot's bytes, which cannot change under a reader."""

    buffer: Buffer

    def __init__(self, shard_buffer: ShardBuffer) -> None:
        super().__init__(shard_buffer.layout, shard_buffer.buffer)
        self.shard_buffer = shard_buffer
        self.run: int | None = None
        self._steps: list[ChangeScan] = []  # newest first
        self._deltas: dict[tuple[bytes, int, int, Basis], Delta | None] = {}

    def follow(self, previous: "Frozen", base: int) -> tuple[ChangeScan, list[Loan]]:
        """Begin to compare this with the snapshot before it, of version `base`."""
        step = ChangeScan(previous.buffer, self.buffer, _unit(self.layout), base)
        self._steps, room = [step], max(_HISTORY_BYTES, self.layout.nbytes // 16)
        for older in previous._steps[: _STEPS - 1]:
            if (room := room - older.nbytes) < 0:
                break
            self._steps.append(older)
        return step, [holding.lend(Loan(step.give_up, math.inf)) for holding in (previous, self)]

    def has_deltas(self, base: Stamp) -> bool:
        return base.run == self.run and any(step.base == base.version for step in self._steps)

    def pack(self, wanted: Wanted, start: int, stop: int, basis: Basis | None, grain: int) -> PackedBatch:
        batches, span = wanted.batches(self.shard_buffer, self.buffer, wanted.table), wanted.span(start, stop)
        whole = batches.payload(span)
        if basis is None:
            return PackedBatch(whole)
        if (key := (wanted.digest, start, stop, basis)) not in self._deltas:
            blob, dense = self._encode(whole.table, basis.stamp.version)
            self._deltas[key] = None
            if 2 * len(blob) + sum(high - low for low, high in dense) < whole.nbytes:
                parallel = basis.on_gpu or streams.gpu(self.buffer.tensor.device) is not None
                checksum = self._checksum(whole, wanted.scratch, grain, parallel=parallel)
                dense = [(span[0] + low, span[0] + high) for low, high in dense]
                fault_point("delta.encoded", blob)
                self._deltas[key] = Delta(Patch(dense, len(blob), checksum, parallel), blob)
        delta = self._deltas[key]
        return PackedBatch(batches.payload(*delta.patch.dense), delta) if delta else PackedBatch(whole)

    def _encode(self, table: RangeTable, base: int) -> tuple[bytearray, Spans]:
        """The new values of single elements since `base`, and the spans that must go dense."""
        low, high = table.extents()
        steps = self._steps[: [step.base for step in self._steps].index(base) + 1]
        found = [step.changes(int(low.min()), int(high.max())) for step in steps]
        offsets, dense = functools.reduce(_union, found)
        unit = min(steps[0].unit, table.alignment)
        if unit < steps[0].unit:
            offsets = (offsets[:, None] + np.arange(0, steps[0].unit, unit)).reshape(-1)
        offsets, positions = table.locate(offsets)
        shift = unit.bit_length() - 1
        blob = _delta.encode(positions >> shift, _delta.gather(self.buffer.tensor, offsets >> shift, unit))
        return bytearray(blob), [(a, b) for a, b in table.locate_spans(dense).tolist()] if len(dense) else []

    def _checksum(self, payload: Payload, scratch: Scratch, grain: int, *, parallel: bool) -> int:
        checksum, device = Checksum(parallel=parallel), self.buffer.tensor.device
        packed = None
        for chunk in payload.chunks(max(grain, _HASHED_ON_HOST if device.type == "cpu" else _HASHED_ON_GPU)):
            if not parallel and (ranges := chunk.host_ranges(chunk.nbytes)):
                for address, nbytes in ranges:
                    checksum.update(torch.frombuffer(host_view(address, nbytes), dtype=torch.uint8))
            else:
                chunk.pack(packed := scratch.take(chunk.nbytes, device).tensor)
                checksum.update(packed[: chunk.nbytes])
        if packed is not None:
            give_back(packed)
        return checksum.digest()


def _shifted(changes: _delta.Differences, by: int) -> _delta.Differences:
    return _delta.Differences(changes.offsets + by, changes.dense + by)


def _union(one: _delta.Differences, other: _delta.Differences) -> _delta.Differences:
    offsets = np.sort(np.concatenate([one.offsets, other.offsets]), kind="stable")  # which merges sorted runs
    starts, stops = np.sort(np.concatenate([one.dense, other.dense]), axis=0).T
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    dense = np.stack([np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])], axis=1)
    return _delta.Differences(offsets[np.diff(offsets, prepend=-1) > 0], dense)


def _unit(layout: ShardLayout) -> int:
    """The size of the elements that have most of the bytes."""
    kinds, nbytes = layout.entries.kinds, collections.Counter({1: 0})
    for kind, count in zip(kinds, np.bincount(layout.entries.index).tolist(), strict=False):
        nbytes[min(kind.itemsize, 8)] += count * kind.itemsize * sum(box.numel for box in kind.boxes)
    return nbytes.most_common(1)[0][0]
