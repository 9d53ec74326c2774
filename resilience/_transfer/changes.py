"""A snapshot as a source: dense, or as what has changed since a version that the reader has.

Each snapshot is compared with the one before it once, for all readers. A delta carries new values, so the
union of the positions of several steps serves a reader that skipped some.
"""

import math
import os
import threading
import time
from collections.abc import Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt
import torch

from transport._runtime import current, in_thread

from .._layout import Piece
from .._membership import Stamp
from . import delta as _delta
from .shard_buffer import ShardBuffer
from .snapshot_refs import Delta, Lendable, Loan, Wanted

Positions = npt.NDArray[np.int64] | None  # None where so much has changed that the tile goes dense
_Tile = tuple[str, int, int]
_STEPS = 8
_HISTORY_BYTES = 64 << 20  # or a sixteenth of the shard, if that is more
_THREADS = max(1, min(8, (os.cpu_count() or 1) // 4))  # besides those that send, which scan too


class DeltaPolicy:
    """Whether deltas pay on a link: they do if it is much slower than the scan."""

    def __init__(self, mode: bool | Literal["auto"]) -> None:
        self.mode = mode
        self.mostly_frozen = False  # then they are used on any link, so that frozen weights travel once
        self.scan_rate = 3e9  # bytes a second, until it has been measured

    def pays(self, link_rate: float | None) -> bool:
        if self.mode != "auto":
            return bool(self.mode)
        slow = link_rate is None or 2 * link_rate < self.scan_rate  # the checksums cost about as much again
        return slow or self.mostly_frozen


class Step:
    """The positions at which one snapshot differs from the one before it, tile by tile."""

    def __init__(self, old: ShardBuffer, new: ShardBuffer, base: int) -> None:
        self.base = base
        self.nbytes = 0
        self._stocks: tuple[ShardBuffer, ShardBuffer] | None = (old, new)
        self._found: dict[_Tile, Positions] = {}
        self._claims: dict[_Tile, threading.Lock] = {}
        self._compared = 0

    def positions(self, tile: _Tile, *, wait: bool = True) -> Positions:
        """Whoever needs a tile first scans it."""
        claim = self._claims.setdefault(tile, threading.Lock())
        if tile not in self._found and claim.acquire(blocking=wait):
            try:
                if tile not in self._found and (stocks := self._stocks):
                    old, new = (stock.tiles[tile][1] for stock in stocks)
                    self._found[tile] = found = _delta.changed(old, new)
                    if found is not None:
                        self.nbytes += found.nbytes
                        self._compared += new.nbytes
            finally:
                claim.release()
        return self._found.get(tile)

    def give_up(self) -> None:
        self._stocks = None

    async def scan(self, loans: Sequence[Loan], policy: DeltaPolicy) -> None:
        """Scan every tile in the background, so that the older snapshot is free again soon."""
        workers, spent = current().workers, list[float]()

        def sweep() -> None:
            started = time.thread_time()
            for tile in list(self._stocks[1].tiles) if self._stocks else ():
                self.positions(tile, wait=False)
            spent.append(time.thread_time() - started)

        def scan() -> None:
            workers.together([sweep] * _THREADS, self.give_up)
            for claim in list(self._claims.values()):  # a reader may be in the middle of one
                with claim:
                    pass

        try:
            await in_thread(scan, self.give_up)
        finally:
            self.give_up()
            for loan in loans:
                loan.end(clean=True)
        if self._compared > 16 << 20 and (seconds := math.fsum(spent)):
            policy.scan_rate = _THREADS * self._compared / seconds


class Frozen(Lendable):
    """A snapshot's bytes, which cannot change under a reader."""

    def __init__(self, stock: ShardBuffer) -> None:
        super().__init__(stock.layout, stock.buffer)
        self.stock = stock
        self.run: int | None = None
        self._steps: list[Step] = []  # newest first
        self._deltas: dict[tuple[int, Piece], Delta | None] = {}

    def follow(self, previous: "Frozen", base: int) -> tuple[Step, list[Loan]]:
        """Begin to compare this with the snapshot before it, of version `base`."""
        step = Step(previous.stock, self.stock, base)
        self._steps, room = [step], max(_HISTORY_BYTES, self.layout.nbytes // 16)
        for older in previous._steps[: _STEPS - 1]:
            if (room := room - older.nbytes) < 0:
                break
            self._steps.append(older)
        return step, [holding.lend(Loan(step.give_up, math.inf)) for holding in (previous, self)]

    def has_deltas(self, base: Stamp) -> bool:
        return base.run == self.run and any(step.base == base.version for step in self._steps)

    def pack(self, wanted: Wanted, indices: Sequence[int], base: Stamp | None) -> list[torch.Tensor | Delta]:
        views = wanted.views(self.stock)
        if base is None:
            return [views[index] for index in indices]
        return [
            self._delta(base.version, wanted.pieces[index], views[index]) or views[index] for index in indices
        ]

    def _delta(self, base: int, piece: Piece, view: torch.Tensor) -> Delta | None:
        if (base, piece) not in self._deltas:
            tile = (self.layout.entries[piece.name].alias_of or piece.name, piece.shard, piece.tile)
            positions, delta = self._positions(base, tile), None
            if positions is not None:
                box, tensor = self.stock.tiles[tile]
                blob = _delta.encode(positions, tensor, box, piece.box)
                if 2 * len(blob) < view.nbytes:
                    delta = Delta(blob, _delta.checksum(view))
            self._deltas[base, piece] = delta
        return self._deltas[base, piece]

    def _positions(self, base: int, tile: _Tile) -> Positions:
        found = []
        for step in self._steps:
            if (positions := step.positions(tile)) is None:
                return None
            found.append(positions)
            if step.base == base:
                break
        return found[0] if len(found) == 1 else np.unique(np.concatenate(found))
