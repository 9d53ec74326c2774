"""Versions that readers may borrow: snapshots, live weights, and what a relay is still receiving."""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec
import torch
import xxhash

from transport._runtime import Buffer

from .._agreement import Failure
from .._layout import Layout, Piece
from .._membership import Stamp
from .protocol import Read
from .shard_buffer import ShardBuffer


class Delta(NamedTuple):
    blob: bytes
    checksum: int  # of the whole piece afterwards, by the publisher


class Wanted:
    """The pieces that a reader asks for, version after version."""

    def __init__(self, pieces: list[Piece], layout: Layout) -> None:
        self.pieces, self.layout_digest = pieces, layout.digest
        self.sizes = []
        for piece in pieces:
            entry = layout.entries.get(piece.name)
            if not (
                entry and 0 <= piece.shard < len(entry.boxes) and entry.boxes[piece.shard].contains(piece.box)
            ):
                raise ValueError(f"it asked for a part of {piece.name!r} that is not held here")
            self.sizes.append(piece.box.numel * entry.itemsize)
        self.nbytes = sum(self.sizes)
        self._views: weakref.WeakKeyDictionary[ShardBuffer, list[torch.Tensor]] = weakref.WeakKeyDictionary()
        self._within: dict[bytes, list[int | None]] = {}

    @functools.cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.layout_digest + msgspec.msgpack.encode(self.pieces))

    def views(self, stock: ShardBuffer) -> list[torch.Tensor]:
        if stock not in self._views:
            self._views[stock] = [stock.view(piece) for piece in self.pieces]
        return self._views[stock]

    def within(self, other: "Wanted") -> Sequence[int | None]:
        """For each piece, the index of one of the other's that contains it."""
        if other.digest == self.digest:
            return range(len(self.pieces))
        if other.digest not in self._within:
            by_tile: dict[tuple[str, int, int], list[int]] = {}
            for index, piece in enumerate(other.pieces):
                by_tile.setdefault((piece.name, piece.shard, piece.tile), []).append(index)
            if len(self._within) >= 32:
                self._within.clear()
            self._within[other.digest] = [
                next(
                    (
                        i
                        for i in by_tile.get((p.name, p.shard, p.tile), ())
                        if other.pieces[i].box.contains(p.box)
                    ),
                    None,
                )
                for p in self.pieces
            ]
        return self._within[other.digest]


@dataclass(eq=False)
class Meter:
    nbytes: int = 0
    tampered: bool = False  # the weights behind a version without a snapshot were found changed


@dataclass(eq=False)
class Loan:
    interrupt: Callable[[], None] | None  # None for a reader whose mapping lasts without the holder
    expected: float | None  # seconds, going by the reader's last read
    started: float = field(default_factory=time.monotonic)
    lender: "Lendable | None" = None

    def end(self, *, clean: bool) -> None:
        if lender := self.lender:
            self.lender = None
            lender.loans.discard(self)
            lender.tainted |= not clean


class Lendable:
    def __init__(self, layout: Layout, buffer: Buffer | None = None) -> None:
        self.layout, self.buffer = layout, buffer
        self.sent = Meter()
        self.loans: set[Loan] = set()
        self.tainted = False  # a reader that is out of touch may still map it

    def lend(self, loan: Loan) -> Loan:
        loan.lender = self
        self.loans.add(loan)
        return loan

    def has_deltas(self, base: Stamp) -> bool:
        return False

    async def available(self, wanted: Wanted, indices: Sequence[int]) -> int:
        """How many of these pieces, from the first, can be packed now: at least one. Raises `Refused`."""
        return len(indices)

    def pack(self, wanted: Wanted, indices: Sequence[int], base: Stamp | None) -> list[torch.Tensor | Delta]:
        """Each piece, or its delta from `base`. Runs on a worker. Raises `Refused`."""
        raise NotImplementedError


class Holder(Protocol):
    def layout(self, digest: bytes) -> Layout | None: ...

    def find(self, read: Read) -> Lendable | Failure: ...

    def buffers(self) -> list[int]: ...
