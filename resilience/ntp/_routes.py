"""Where one rank's gradients go so that ranks pair one to one across replicas. Plain data, the same each step.

The *sync* layout is that of the smallest replica, with each element owned once. A bucket's gradients move onto
it inside each replica, are summed between the paired ranks, and move back.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ._units import FusedSplit, Ranges, Seat, shared


class Gradient(NamedTuple):
    """One trained tensor's full shape and split."""

    name: str
    shape: tuple[int, ...]  # of the full tensor
    dtype: str
    itemsize: int
    cut: FusedSplit | None

    def shape_of(self, slices: int) -> tuple[int, ...]:
        """A whole tensor is sliced along a dimension of 1 that is put in front."""
        if self.cut is None:
            return (slices, *self.shape)
        return (*self.shape[: self.cut.dim], slices, *self.shape[self.cut.dim + 1 :])


class SliceRun(NamedTuple):
    """Consecutive slices of a bucket's tensor, by their place in this rank's gradient or in its sync buffer."""

    tensor: int
    start: int
    length: int


class Traffic(NamedTuple):
    """For each rank of the replica: the runs of the gradients that it owns, and the owned runs that it holds."""

    theirs: list[list[SliceRun]]
    ours: list[list[SliceRun]]


@dataclass(frozen=True)
class GradientRoute:
    """How one bucket of gradients moves between the ranks of a replica."""

    gradients: Sequence[Gradient]
    owned: list[int]  # slices of each tensor in this rank's sync buffer
    kept: list[tuple[SliceRun, SliceRun]]  # in the gradient, and in the sync buffer
    out: Traffic | None  # None if no rank of the replica has anything to move
    back: Traffic | None


def buckets(gradients: Sequence[Gradient], full_degree: int, limit: int) -> list[list[Gradient]]:
    """About `limit` bytes a rank in each, in the order of the backward pass, and the same on every rank."""
    found: list[list[Gradient]] = []
    # Whole tensors are small and move differently, so they wait and go together.
    for whole in (False, True):
        room = 0.0
        for gradient in reversed([g for g in gradients if (g.cut is None) == whole]):
            size = math.prod(gradient.shape) * gradient.itemsize / (1 if whole else full_degree)
            if size > room or found[-1][-1].dtype != gradient.dtype or not room:
                found.append([])
                room = limit
            found[-1].append(gradient)
            room -= size
    return found


def route(bucket: Sequence[Gradient], seat: Seat, sync_degree: int) -> GradientRoute:
    ranks, me = range(seat.degree), seat.rank
    owned, kept = [], []
    traffic = Traffic([[] for _ in ranks], [[] for _ in ranks])
    moves = False
    for index, gradient in enumerate(bucket):
        held, owns = _layouts(gradient.cut, seat.full_degree, seat.degree, sync_degree, index % sync_degree)
        moves |= held != owns
        owned.append(sum(map(len, owns[me])))
        kept += [(SliceRun(index, a, n), SliceRun(index, b, n)) for a, b, n in shared(held[me], owns[me])]
        for other in ranks:
            if other != me:
                traffic.theirs[other] += [SliceRun(index, a, n) for a, _, n in shared(held[me], owns[other])]
                traffic.ours[other] += [SliceRun(index, b, n) for _, b, n in shared(held[other], owns[me])]
    back = traffic if moves else None
    # Every rank has the whole gradient of a whole tensor already, so its owner needs nobody's.
    return GradientRoute(bucket, owned, kept, None if bucket[0].cut is None else back, back)


@functools.lru_cache(maxsize=1024)
def _layouts(
    cut: FusedSplit | None, full_degree: int, degree: int, sync_degree: int, owner: int
) -> tuple[list[Ranges], list[Ranges]]:
    """What each rank holds and owns. A whole tensor is one slice, of `owner`."""
    if cut is None:
        return [(range(1),)] * degree, [(range(1),) * (rank == owner) for rank in range(degree)]
    held = [cut.held(Seat(full_degree, degree, rank)) for rank in range(degree)]
    owns = [cut.owned(Seat(full_degree, sync_degree, rank)) for rank in range(sync_degree)]
    return held, owns + [()] * (degree - sync_degree)
