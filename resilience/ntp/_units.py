"""Which units a rank holds at each degree.

The maps are nested: one degree down, the last rank's units are dealt out and everyone else keeps theirs. So a
replica's layout depends on no other's, and between any two degrees only the extra ranks' units move.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._errors import LayoutError
from .._layout import Box, split, whole

Ranges = tuple[range, ...]  # in rising order, and apart


def unit_map(units: int, full_degree: int, degree: int) -> list[tuple[range, ...]]:
    """Each rank's units, in a replica of `degree` ranks within a job whose largest has `full_degree`."""
    if not 1 <= degree <= full_degree:
        raise LayoutError(f"degree must be from 1 to the full degree, {full_degree}, not {degree}")
    return list(_unit_map(units, full_degree, degree))


@functools.lru_cache(maxsize=256)
def _unit_map(units: int, full_degree: int, degree: int) -> tuple[Ranges, ...]:
    held = [[part] for part in split(units, full_degree)]
    for fewer in range(full_degree - 1, degree - 1, -1):
        orphans = list(merged(held.pop()))
        for mine, share in zip(held, split(units, fewer), strict=True):
            lacking = len(share) - sum(map(len, mine))
            while lacking:
                mine.append(orphans[0][:lacking])
                orphans[:1] = filter(None, [orphans[0][lacking:]])
                lacking -= len(mine[-1])
    return tuple(map(merged, held))


def merged(ranges: Iterable[range]) -> Ranges:
    result: list[range] = []
    for part in sorted(filter(None, ranges), key=lambda part: part.start):
        if result and part.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, part.stop))
        else:
            result.append(part)
    return tuple(result)


def shared(first: Ranges, second: Ranges) -> Iterator[tuple[int, int, int]]:
    """Each run that both have: where it starts when the first lie end to end, where in the second, its length."""
    before = 0
    for ours in first:
        others = 0
        for theirs in second:
            start, stop = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
            if start < stop:
                yield before + start - ours.start, others + start - theirs.start, stop - start
            others += len(theirs)
        before += len(ours)


@dataclass(frozen=True)
class Split:
    """How a tensor is split: `size` elements along `dim`, which belong to `units` units that are dealt out whole.

    Without `units` each element is one. Each `group` of consecutive units shares one slice, as query heads
    share a KV head: every rank with one of them holds the slice, and their gradients for it are summed.
    """

    dim: int
    size: int
    units: int = 0
    group: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "units", self.units or self.size)
        numbers = self.dim + 1, self.size, self.units, self.group
        if not all(type(number) is int and number > 0 for number in numbers):
            raise LayoutError(f"{self} needs whole numbers: dim from 0, and the others from 1")
        if self.units % self.group or self.size % (self.units // self.group):
            raise LayoutError(f"in {self}, group must divide units, and units // group must divide size")


Splits = Mapping[str, Split | Sequence[Split] | None]


class Seat(NamedTuple):
    """A rank's position in a replica that runs at some degree."""

    full_degree: int
    degree: int
    rank: int


class FusedSplit(NamedTuple):
    """The splits that lie end to end along one dimension of a tensor."""

    splits: tuple[Split, ...]

    @property
    def dim(self) -> int:
        return self.splits[0].dim

    @property
    def size(self) -> int:
        return sum(part.size for part in self.splits)

    def held(self, seat: Seat) -> Ranges:
        return _elements(self, seat, owned=False)

    def owned(self, seat: Seat) -> Ranges:
        """Of a slice that several ranks hold, the owner is the one with its first unit."""
        return _elements(self, seat, owned=True)


@functools.lru_cache(maxsize=4096)
def _elements(cut: FusedSplit, seat: Seat, *, owned: bool) -> Ranges:
    found, top = [], 0
    for part in cut.splits:
        width = part.size // (part.units // part.group)
        for units in _unit_map(part.units, seat.full_degree, seat.degree)[seat.rank]:
            first = -(-units.start // part.group) if owned else units.start // part.group
            found.append(range(top + first * width, top + -(-units.stop // part.group) * width))
        top += part.size
    return merged(found)


def boxes(
    shape: Sequence[int], cut: FusedSplit | None, seat: Seat, *, owned: bool = False
) -> tuple[Box, ...]:
    """What a seat holds, or owns, of a tensor of this full shape. The first rank owns a whole one."""
    full = whole(shape)
    if cut is None:
        parts = [] if owned and seat.rank else [full]
    else:
        parts = [full.along(cut.dim, part.start, part.stop) for part in _elements(cut, seat, owned=owned)]
    return tuple(box for box in parts if box.numel)


def view(local: torch.Tensor, cut: FusedSplit | None, seat: Seat, box: Box) -> torch.Tensor:
    """A box of the full tensor, within the seat's part of it."""
    if cut:
        wanted = range(box.offset[cut.dim], box.offset[cut.dim] + box.shape[cut.dim])
        ((at, _, length),) = shared(cut.held(seat), (wanted,))
        box = box.along(cut.dim, at, at + length)
    return local.detach()[box.slices(whole(local.shape))]


def cuts(splits: Splits) -> dict[str, FusedSplit | None]:
    """A user's description, checked."""
    if not isinstance(splits, Mapping) or not splits:
        raise LayoutError("splits must map each parameter's name to a Split, or to None if it stays whole")
    found: dict[str, FusedSplit | None] = {}
    for name, value in splits.items():
        parts = tuple(value) if isinstance(value, list | tuple) else (value,)
        if value is not None and not (parts and all(isinstance(part, Split) for part in parts)):
            raise LayoutError(f"splits[{name!r}] must be a Split, a list of them or None, not {value!r}")
        if value is not None and len({part.dim for part in parts}) > 1:
            raise LayoutError(f"the splits of {name!r} lie end to end, so they need the same dim")
        found[name] = None if value is None else FusedSplit(parts)
    return found
