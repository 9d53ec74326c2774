"""Versions that readers may borrow: snapshots, live weights, and what a relay is still receiving."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from transport._runtime import Buffer
from transport.backends import Payload

from .._agreement import Failure
from .._layout import ShardLayout
from .._membership import Stamp
from .protocol import Patch, Read
from .wanted import Wanted


class Delta(NamedTuple):
    """The changed elements of one batch."""

    patch: Patch
    blob: bytearray


class PackedBatch(NamedTuple):
    """One batch: all of its bytes, or a delta and the bytes of that delta's dense spans."""

    payload: Payload
    delta: Delta | None = None


class Basis(NamedTuple):
    """What a reader that takes deltas has."""

    stamp: Stamp
    on_gpu: bool


@dataclass(eq=False)
class Meter:
    """Counts the bytes that have moved."""

    nbytes: int = 0
    tampered: bool = False  # the weights behind a version without a snapshot were found changed


@dataclass(eq=False)
class Loan:
    """One reader's hold on a version, which keeps its memory from being reused."""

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
    """One version's bytes, as a source for readers."""

    def __init__(self, layout: ShardLayout, buffer: Buffer | None = None) -> None:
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

    async def available(self, wanted: Wanted, start: int, stop: int, basis: Basis | None) -> int:
        """Where a batch of these pieces can end now: after at least one. Raises `Refused`."""
        return stop

    def pack(self, wanted: Wanted, start: int, stop: int, basis: Basis | None, grain: int) -> PackedBatch:
        """Runs on a worker. The batch is good until the next call for this `wanted`. Raises `Refused`."""
        raise NotImplementedError


class Holder(Protocol):
    """Whatever has versions that a read server can serve."""

    def layout(self, digest: bytes) -> ShardLayout | None: ...

    def find(self, read: Read) -> Lendable | Failure: ...

    def buffers(self) -> list[int]: ...
