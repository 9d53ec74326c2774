"""Where fetched pieces wait to be applied, and the copies that apply them."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from transport._runtime import DTYPES, Buffer, Copies, bits, offsets, typed

from .. import Box, LayoutError
from .._layout import Layout, Use
from .._membership import Stamp
from .shard_buffer import ShardBuffer
from .snapshot_refs import Wanted
from .target import Target


@dataclass(frozen=True)
class Place:
    """Where staging memory is."""

    device: torch.device
    pinned: bool


class Fill(NamedTuple):
    name: str
    box: Box
    destination: torch.Tensor
    source: torch.Tensor


class Landing:
    """Pieces that can be read in this process: in staging memory, or in a snapshot that is mapped here."""

    def __init__(self, uses: list[Use], views: list[torch.Tensor] | None) -> None:
        """Without views, it stands for pieces that go straight into the weights."""
        self.uses, self.views = uses, views or []
        self.has_checks = any(use.checks for use in uses)
        # Weak, since a landing in a mapped snapshot can outlive the weights of an elastic group's old layout.
        self._prepared: weakref.WeakKeyDictionary[ShardBuffer, tuple[list[Fill], Copies]]
        self._prepared = weakref.WeakKeyDictionary()

    def prepared(self, target: Target) -> bool:
        return target.stock in self._prepared

    def fills(self, target: Target) -> list[Fill]:
        return self._prepare(target)[0]

    def copies(self, target: Target) -> Copies:
        return self._prepare(target)[1]

    def _prepare(self, target: Target) -> tuple[list[Fill], Copies]:
        if not self.prepared(target):
            fills = [
                Fill(
                    name, box, destination, view if box == use.piece.box else view[box.slices(use.piece.box)]
                )
                for use, view in zip(self.uses, self.views, strict=True)
                for name in use.fills
                for destination, box in target.parts(name, use.piece.box)
            ]
            self._prepared[target.stock] = fills, Copies((fill.destination, fill.source) for fill in fills)
        return self._prepared[target.stock]


class Route:
    """The pieces that one holder supplies. It is planned once and used for every version."""

    def __init__(self, uses: list[Use], layout: Layout, place: Place) -> None:
        self.uses, self.layout, self.place = uses, layout, place
        self.wanted = Wanted([use.piece for use in uses], layout)
        self.dtypes = [DTYPES[layout.entries[use.piece.name].dtype] for use in uses]
        self.base: Stamp | None = None  # the last version that its staging held whole
        self.rate: float | None = None  # of dense bytes, in bytes a second
        self.tried_directly = False
        self._starts, self._nbytes = offsets(
            zip(self.wanted.sizes, (d.itemsize for d in self.dtypes), strict=True)
        )

    def within(self, stock: ShardBuffer) -> Landing:
        return Landing(self.uses, [stock.view(use.piece) for use in self.uses])

    def staged(self) -> Landing:
        return self._staging[1]

    def memory(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """Where pieces land: one range if they lie in staging as they do on the wire, which saves a copy."""
        if not indices:
            return []
        first, last = indices[0], indices[-1]
        if last - first + 1 == len(indices) and len({self.dtypes[index].itemsize for index in indices}) == 1:
            return [
                self._staging[0].tensor[self._starts[first] : self._starts[last] + self.wanted.sizes[last]]
            ]
        return [self.staged().views[index] for index in indices]

    def measured(self, dense_bytes: int, seconds: float, *, whole: bool) -> None:
        """Note the rate of a read from the holder, or of a `whole` version. One bad day counts for little."""
        if dense_bytes >= max(1 << 20, self.wanted.nbytes // 2 if whole else 0):
            self.rate = max(dense_bytes / seconds, (self.rate or 0.0) * (0.7 if whole else 1.0))
            self.tried_directly |= not whole

    @functools.cached_property
    def _staging(self) -> tuple[Buffer, Landing]:
        """Made on first use, since a route whose holder is mapped needs none."""
        buffer = Buffer(self._nbytes, self.place.device, pinned=self.place.pinned)
        parts = zip(self._starts, self.dtypes, self.uses, strict=True)
        return buffer, Landing(
            self.uses, [typed(buffer.tensor, at, d, use.piece.box.shape) for at, d, use in parts]
        )


def check_ties(landings: list[Landing], target: Target) -> None:
    """Destinations that are one tensor can take two published tensors only if those are equal."""
    staged = [pair for landing in landings for pair in zip(landing.uses, landing.views, strict=True)]
    fills = defaultdict(list)
    for use, view in staged:
        for name in use.fills:
            fills[name].append((use.piece, view))
    for use, view in staged:
        for name in use.checks:
            dtype = DTYPES[target.layout.entries[name].dtype]
            for piece, other in fills[name]:
                if (box := piece.box.intersect(use.piece.box)) and not torch.equal(
                    bits(view[box.slices(use.piece.box)].to(dtype)),
                    bits(other[box.slices(piece.box)].to(view.device, dtype)),
                ):
                    raise LayoutError(
                        f"the destination ties {use.piece.name!r} to {piece.name!r}, but the published tensors "
                        "differ; untie them here, or tie them on the trainer"
                    )
