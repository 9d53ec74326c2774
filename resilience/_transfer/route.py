"""A reader's side of a route: what each piece is for, and the memory that the pieces arrive in."""

from transport._runtime import DTYPES, Buffer, Copies, RangeTable, typed

from .._layout import ShardLayout, Use, planner
from .._membership import Stamp
from .placement import MemoryPlace
from .shard_buffer import ShardBuffer
from .staging import Landing
from .wanted import Batches, Wanted

WINDOW = planner.PIECE_BYTES  # through which a subscriber without staging receives


class Staging:
    """A route's pieces, end to end in one buffer."""

    def __init__(self, buffer: Buffer, landing: Landing, nbytes: int) -> None:
        self.buffer, self.landing = buffer, landing
        self.batches = Batches(buffer, RangeTable.flat(0, nbytes))


class Route:
    """The pieces that one holder supplies. It is planned once and used for every version."""

    def __init__(self, uses: list[Use], layout: ShardLayout, place: MemoryPlace, total: int) -> None:
        """`total` is the bytes of all of this rank's routes."""
        self.uses, self.layout, self.place = _ordered(uses, layout), layout, place
        self.wanted = Wanted([use.piece for use in self.uses], layout)
        self.unstaged = Landing(self.uses, None)
        self.staging: Staging | None = None  # made on first use, since a route that is mapped needs none
        self.base: Stamp | None = None  # the last version that its staging held whole
        self.rate: float | None = None  # of dense bytes, in bytes a second
        self.tried_directly = False
        self._total = total
        self._window: Buffer | None = None
        self._windows: dict[tuple[int, int], Staging] = {}

    @property
    def ready(self) -> bool:
        """Whether `staged` has nothing to do."""
        return self.staging is not None and not self.staging.buffer.abandoned

    def staged(self) -> Staging:
        """Runs on a worker, unless it is `ready`. Raises MemoryError."""
        if (old := self.staging) and not old.buffer.abandoned:
            return old
        buffer = self.place.staging(self.wanted.nbytes, self._total)
        if old:  # a read that could not be cancelled may still write there
            Copies([(buffer.tensor, old.buffer.tensor)]).run()
        self.staging, self.base = self._over(buffer, 0, len(self.uses)), None
        return self.staging

    def window(self) -> Buffer:
        """Room for one batch, in place of staging. Runs on a worker. Raises MemoryError."""
        if self._window is None or self._window.abandoned:
            nbytes = max(min(WINDOW, self.wanted.nbytes), int(self.wanted.sizes.max()))
            self._window, self._windows = self.place.staging(nbytes, nbytes), {}
        return self._window

    def in_window(self, start: int, stop: int) -> Staging:
        buffer = self.window()
        if (start, stop) not in self._windows:
            if any(start < high and low < stop for low, high in self._windows):
                self._windows.clear()
            self._windows[start, stop] = self._over(buffer, start, stop)
        return self._windows[start, stop]

    def within(self, shard_buffer: ShardBuffer) -> Landing:
        return Landing(self.uses, [shard_buffer.view(use.piece) for use in self.uses])

    def measured(self, dense_bytes: int, seconds: float, *, whole: bool) -> None:
        """Note the rate of a read from the holder, or of a `whole` version."""
        if dense_bytes >= max(1 << 20, self.wanted.nbytes // 2 if whole else 0):
            # A decaying maximum, so that one slow read barely lowers the estimate.
            self.rate = max(dense_bytes / seconds, (self.rate or 0.0) * (0.7 if whole else 1.0))
            self.tried_directly |= not whole

    def _over(self, buffer: Buffer, start: int, stop: int) -> Staging:
        uses, starts, entries = (
            self.uses[start:stop],
            self.wanted.starts[start : stop + 1],
            self.layout.entries,
        )
        views = [
            typed(buffer.tensor, at - starts[0], DTYPES[entries[use.piece.name].dtype], use.piece.box.shape)
            for use, at in zip(uses, starts, strict=False)
        ]
        return Staging(buffer, Landing(uses, views), starts[-1] - starts[0])


def _ordered(uses: list[Use], layout: ShardLayout) -> list[Use]:
    """In the holder's order, so that neighbours merge. Odd sizes go last, so that no piece needs padding.

    Strided pieces go apart from the others, which can then be sent without being packed.
    """
    positions = layout.entries.names.positions

    def key(use: Use) -> tuple[object, ...]:
        piece, entry = use.piece, layout.entries[use.piece.name]
        bits = piece.box.numel * entry.itemsize | 16
        strided = piece.box.shape[1:] != entry.boxes[piece.shard].shape[1:]
        return (
            -(bits & -bits),
            strided,
            positions[entry.alias_of or entry.name],
            piece.shard,
            piece.box.offset,
        )

    return sorted(uses, key=key)
