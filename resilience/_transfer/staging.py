"""Fetched pieces that wait to be applied, and the copies that apply them."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch

from transport._runtime import DTYPES, Copies, bits
from transport._runtime.cuda import streams

from .._layout import Use, tie_error
from .fingerprints import Fill, Fingerprinter
from .shard_buffer import ShardBuffer
from .target import Target


@dataclass
class _Prepared:
    fills: list[Fill]
    copies: Copies
    printer: Fingerprinter | None = None


class Landing:
    """Pieces that can be read in this process: in staging memory, or in a snapshot that is mapped here."""

    def __init__(self, uses: list[Use], views: list[torch.Tensor] | None) -> None:
        """Without views, it stands for pieces that go straight into the weights."""
        self.uses, self.views = uses, views or []
        self.has_checks = any(use.checks for use in uses)
        # Weak, since a landing in a mapped snapshot can outlive the weights of an elastic group's old layout.
        self._prepared: weakref.WeakKeyDictionary[ShardBuffer, _Prepared] = weakref.WeakKeyDictionary()

    def prepared(self, target: Target) -> bool:
        return target.shard_buffer in self._prepared

    def fills(self, target: Target) -> list[Fill]:
        return self._prepare(target).fills

    def copies(self, target: Target) -> Copies:
        return self._prepare(target).copies

    def fingerprinter(self, target: Target) -> Fingerprinter:
        prepared = self._prepare(target)
        prepared.printer = prepared.printer or Fingerprinter(prepared.fills, target.scratch)
        return prepared.printer

    def _prepare(self, target: Target) -> _Prepared:
        if not self.prepared(target):
            fills = [
                Fill(
                    name, box, destination, view if box == use.piece.box else view[box.slices(use.piece.box)]
                )
                for use, view in zip(self.uses, self.views, strict=True)
                for name in use.fills
                for destination, box in target.parts(name, use.piece.box)
            ]
            copies = Copies((fill.destination, fill.source) for fill in fills)
            self._prepared[target.shard_buffer] = _Prepared(fills, copies)
        return self._prepared[target.shard_buffer]


def check_ties(landings: list[Landing], target: Target) -> None:
    """Destinations that are one tensor can take two published tensors only if those are equal."""
    staged = [pair for landing in landings for pair in zip(landing.uses, landing.views, strict=True)]
    fills = defaultdict(list)
    for use, view in staged:
        for name in use.fills:
            fills[name].append((use.piece, view))
    for use, view in staged:
        for name in use.checks:
            entry = target.layout.entries[name]
            destination, dtype = entry.alias_of or name, DTYPES[entry.dtype]
            for piece, other in fills[destination]:
                if (box := piece.box.intersect(use.piece.box)) and not _equal(
                    view[box.slices(use.piece.box)], other[box.slices(piece.box)], dtype
                ):
                    raise tie_error(name, destination, "the published tensors differ")


def _equal(one: torch.Tensor, other: torch.Tensor, dtype: torch.dtype) -> bool:
    with streams.sides([one.device, other.device]):
        return torch.equal(bits(one.to(dtype)), bits(other.to(one.device, dtype)))
