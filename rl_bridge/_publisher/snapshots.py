"""A publisher's snapshots, and which of them gives way to the next one."""

import time
from collections.abc import Callable

from resilience._agreement import replaces
from resilience._membership import Stamp
from resilience._transfer import Frozen, Live, Loan, ShardBuffer

from .._member import MOVED_ON, CheckedPart, Held, Readable, Unreadable, checksum

_SPARE_FOR = 8  # publishes after which memory that a slow reader once needed is given back


class Snapshot:
    """A published version. With `snapshot=False` its holding is the trainer's live weights."""

    def __init__(self, holding: Frozen | Live, version: int) -> None:
        self.holding, self.version = holding, version
        self.stamp: Stamp | None = None  # both unknown until this rank has a seat
        self.term: int | None = None
        self.passed_over = 0
        self.sample: tuple[bytes, tuple[int | None, ...]] | None = None  # of what other ranks hold too

    def seat(self, run: int, term: int) -> None:
        self.stamp, self.term = Stamp(run, self.version), term
        if isinstance(self.holding, Frozen):
            self.holding.run = run

    def equals(self, other: "Snapshot") -> bool:
        """Reads every byte of both. Runs on a worker."""
        layout = self.holding.layout
        parts = ((name, box) for name, entry in layout.distinct.items() for box in entry.boxes)
        if isinstance(self.holding, Live) and not self.holding.unchanged(parts):
            return False
        pairs = zip(self.holding.shard_buffer.flat(), other.holding.shard_buffer.flat(), strict=True)
        return layout.digest == other.holding.layout.digest and all(
            checksum(ours, ours.dtype, None) == checksum(theirs, theirs.dtype, None) for ours, theirs in pairs
        )

    def let_go(self) -> None:
        for loan in list(self.holding.loans):
            if loan.interrupt:
                loan.interrupt()
            loan.end(clean=False)


class Snapshots:
    """The versions that a trainer rank keeps."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.all: list[Snapshot] = []  # oldest first

    def get(self, term: int, version: int) -> Snapshot | None:
        return next((s for s in self.all if (s.term, s.version) == (term, version)), None)

    def drop_replaced_by(self, snapshot: Snapshot) -> None:
        self.all = [s for s in self.all if not replaces(snapshot, s)]

    def readable(self) -> dict[Held, Readable]:
        return {
            Held(s.stamp, s.holding.layout.digest, s.term or 0): self._readable(s)
            for s in self.all
            if s.stamp
        }

    def has_room(self, needed: Callable[[Snapshot], bool]) -> bool:
        return sum(map(needed, self.all)) < self.limit

    def make_room(self, needed: Callable[[Snapshot], bool], announced: Stamp | None) -> ShardBuffer | None:
        """Take out a snapshot if one is free or must go, and return its memory if that may be overwritten."""
        self.all = [s for s in self.all if needed(s) or s.holding.loans or not s.holding.tainted]
        spare = [s for s in self.all if not needed(s)]
        free = [s for s in spare if not s.holding.loans and (s.stamp is None or s.stamp != announced)]
        if free:
            victim = free.pop()
            for other in free:
                other.passed_over += 1
            self.all = [s for s in self.all if s.passed_over < _SPARE_FOR]
        elif spare and len(self.all) >= self.limit:
            victim = min(spare, key=_harm)
        else:
            return None
        self.all.remove(victim)
        if not (victim.holding.loans or victim.holding.tainted):
            return victim.holding.shard_buffer
        victim.let_go()  # its memory goes with its readers, and is never written again
        return None

    def _readable(self, snapshot: Snapshot) -> Readable:
        holding = snapshot.holding

        def check(parts: list[CheckedPart]) -> None:
            if snapshot not in self.all:  # it is taken out before its memory is used again
                raise Unreadable(MOVED_ON)
            if isinstance(holding, Live) and not holding.unchanged((part.name, part.box) for part in parts):
                raise Unreadable("it keeps no snapshot, and its weights have changed since it published them")

        return Readable(lambda: holding.shard_buffer, check)


def _harm(snapshot: Snapshot) -> tuple[int, float]:
    """Readers that map it lose nothing. Among the others, those with the longest way to go lose least."""
    streaming = [_time_to_go(loan) for loan in snapshot.holding.loans if loan.interrupt]
    return (2, -min(streaming)) if streaming else (bool(snapshot.holding.loans), 0.0)


def _time_to_go(loan: Loan) -> float:
    elapsed = time.monotonic() - loan.started
    if loan.expected is None:
        return -elapsed  # among unknown readers the first one finishes, or they would starve each other
    return loan.expected - elapsed if elapsed < loan.expected else elapsed
