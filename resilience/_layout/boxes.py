"""Axis-aligned regions of a tensor."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from .._errors import LayoutError

_FEW = 64  # boxes that are quicker to go through than to search


class Box(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The elements from `offset` up to `offset + shape`, in the full tensor's coordinates."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return "[" + ", ".join(f"{o}:{o + n}" for o, n in zip(self.offset, self.shape, strict=True)) + "]"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        """The elements that both have, or None."""
        offset, shape = [], []
        for a, n, b, m in zip(self.offset, self.shape, other.offset, other.shape, strict=True):
            start, stop = max(a, b), min(a + n, b + m)
            if start >= stop:
                return None
            offset.append(start)
            shape.append(stop - start)
        return Box(tuple(offset), tuple(shape))

    def subtract(self, other: "Box") -> "list[Box]":
        """Disjoint boxes for the elements that `other` lacks."""
        common = self.intersect(other)
        if common is None:
            return [self]
        rest, parts = self, []
        for dim, (start, length) in enumerate(zip(common.offset, common.shape, strict=True)):
            low, high = rest.offset[dim], rest.offset[dim] + rest.shape[dim]
            if low < start:
                parts.append(rest.along(dim, low, start))
            if start + length < high:
                parts.append(rest.along(dim, start + length, high))
            rest = rest.along(dim, start, start + length)
        return parts

    def along(self, dim: int, start: int, stop: int) -> "Box":
        """This box with one dimension replaced by `start:stop`."""
        return Box(
            (*self.offset[:dim], start, *self.offset[dim + 1 :]),
            (*self.shape[:dim], stop - start, *self.shape[dim + 1 :]),
        )

    def contains(self, other: "Box") -> bool:
        return len(self.shape) == len(other.offset) == len(other.shape) and all(
            m >= 0 and a <= b and b + m <= a + n
            for a, n, b, m in zip(self.offset, self.shape, other.offset, other.shape, strict=True)
        )

    def slices(self, within: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `within`."""
        return tuple(
            slice(o - base, o - base + n)
            for o, n, base in zip(self.offset, self.shape, within.offset, strict=True)
        )


def whole(shape: Iterable[int]) -> Box:
    sizes = tuple(shape)
    return Box((0,) * len(sizes), sizes)


def nearby(boxes: Sequence[Box]) -> Callable[[Box], Sequence[int]]:
    """A search for the numbers of the boxes that may meet another, in order.

    A tensor whose rows are permuted has a box for every row or two, too many to compare in pairs.
    """
    if len(boxes) <= _FEW or not boxes[0].shape:
        return lambda box: range(len(boxes))
    order = sorted(range(len(boxes)), key=lambda number: boxes[number].offset[0])
    tops = [boxes[number].offset[0] for number in order]
    ends = list(itertools.accumulate((boxes[n].offset[0] + boxes[n].shape[0] for n in order), max))

    def search(box: Box) -> list[int]:
        top, end = box.offset[0], box.offset[0] + box.shape[0]
        return sorted(order[bisect.bisect_right(ends, top) : bisect.bisect_left(tops, end)])

    return search


def without(boxes: Iterable[Box], holes: Iterable[Box]) -> list[Box]:
    # In order, holes wear a box down from one end. At random they would shatter it.
    ordered = sorted(holes, key=lambda hole: (hole.offset, hole.shape))
    near, found = nearby(ordered), []
    for box in boxes:
        rest = [box]
        for number in near(box):
            rest = [piece for part in rest for piece in part.subtract(ordered[number])]
        found += rest
    return found


def overlap(boxes: Sequence[Box]) -> bool:
    """Whether an element is in two of them. It sweeps along the dimension in which they differ most."""
    if len(boxes) < 2 or not boxes[0].shape:
        return len(boxes) > 1
    dim = max(range(len(boxes[0].offset)), key=lambda d: len({box.offset[d] for box in boxes}))
    open_boxes: list[Box] = []
    for box in sorted(boxes, key=lambda box: box.offset[dim]):
        open_boxes = [other for other in open_boxes if other.offset[dim] + other.shape[dim] > box.offset[dim]]
        if any(box.intersect(other) for other in open_boxes):
            return True
        open_boxes.append(box)
    return False


def disjoint(boxes: Iterable[Box]) -> list[Box]:
    """The same elements, each in one box only."""
    given, result = [box for box in boxes if box.numel], list[Box]()
    if not overlap(given):
        return given
    for box in given:
        result += without([box], result)
    return result


def tiles(box: Box, limit: int) -> Iterator[Box]:
    """Cut a box into parts of at most `limit` elements, in row-major order."""
    return (tile for _, tile in tiled(box, limit, box))


def tiled(box: Box, limit: int, part: Box) -> Iterator[tuple[int, Box]]:
    """A non-empty part of a box, cut where `tiles(box, limit)` are, with the index of each one's tile."""
    if box.numel <= limit:
        yield 0, part
        return
    dim, row = 0, box.numel // box.shape[0]
    while row > max(1, limit):
        dim += 1
        row //= box.shape[dim]
    step, base = max(1, limit // row), box.offset[dim]
    across = -(-box.shape[dim] // step)
    low, high = part.offset[dim], part.offset[dim] + part.shape[dim]
    offset, shape, ones = part.offset[dim + 1 :], part.shape[dim + 1 :], (1,) * dim
    for outer in itertools.product(
        *(range(part.offset[d], part.offset[d] + part.shape[d]) for d in range(dim))
    ):
        before = 0
        for d, at in enumerate(outer):
            before = before * box.shape[d] + at - box.offset[d]
        for index in range((low - base) // step, -((base - high) // step)):
            start, stop = max(low, base + index * step), min(high, base + (index + 1) * step)
            yield before * across + index, Box((*outer, start, *offset), (*ones, stop - start, *shape))


def check_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise LayoutError(f"rank {rank} is not in a group of {world_size}: it needs 0 <= rank < world_size")


def split(total: int, parts: int, unit: int = 1) -> list[range]:
    """The most even split of `total` into `parts` contiguous ranges of whole units, larger ones first."""
    if total < 0 or parts < 1 or unit < 1:
        raise LayoutError(
            f"cannot split {total} into {parts} parts in units of {unit}: "
            "the total must not be negative, and parts and unit must be at least 1"
        )
    if total % unit:
        raise LayoutError(f"cannot split {total} in units of {unit}: it is not a whole number of units")
    size, extra = divmod(total // unit, parts)
    edges = [(i * size + min(i, extra)) * unit for i in range(parts + 1)]
    return [range(edges[i], edges[i + 1]) for i in range(parts)]
