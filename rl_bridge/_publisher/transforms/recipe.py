"""How a rank's snapshot is computed, and what it must trade with other ranks for that. No I/O, no tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch

from resilience import Box, LayoutError
from resilience._layout import (
    FP8,
    SCALES,
    Entry,
    Shard,
    ShardLayout,
    disjoint,
    scale_box,
    scale_shape,
    whole,
    without,
)
from transport._runtime import DTYPE_NAMES

from ..._weights import Factor, Lora, Trained
from ..._weights import fp8 as blocks

_BATCH_BYTES = 4 << 20  # of LoRA factors that are gathered at a time
PEAKS = "the FP8 blocks of "  # before a name, the key under which ranks trade its maxima


@dataclass
class ComputedTensor:
    """One tensor that is computed."""

    name: str
    quantised: bool
    regions: list[tuple[int, Box]]  # each with the number of its shard
    # Those with blocks that reach beyond them. Their maxima are taken first, and traded.
    edges: list[tuple[int, Box]] = field(default_factory=list)


@dataclass(eq=False)
class Recipe:
    """Which tensors a rank computes, and what it offers to and needs from the others."""

    layout: ShardLayout
    batches: list[list[ComputedTensor]]
    offers: ShardLayout  # what other ranks may ask this one for
    wants: ShardLayout


def make_recipe(copied: ShardLayout, trained: Trained, dtypes: Mapping[str, torch.dtype | None]) -> Recipe:
    """`dtypes` has the tensors to compute, with None for those to quantise."""
    entries = list(copied.entries.values())
    offers: list[Entry] = []
    wants: list[Entry] = []
    batches: list[list[ComputedTensor]] = [[]]
    room = _BATCH_BYTES
    for name, dtype in dtypes.items():
        shards = trained.shards[name]
        own, shape, boxes = shards[0].tensor.dtype, shards[0].global_shape, _boxes(shards)
        stored = dtype or FP8
        narrowed_from = None if stored == own else DTYPE_NAMES[own]
        entries.append(Entry(name, DTYPE_NAMES[stored], shape, boxes, narrowed_from))
        regions = [(at, region) for at, box in enumerate(boxes) for region in blocks.regions(box)]
        job = ComputedTensor(name, dtype is None, regions)
        if job.quantised:
            if name + SCALES in trained.shards:
                raise LayoutError(f"the scales of {name!r} would clash with {name + SCALES!r}: rename one")
            scales = tuple(disjoint(map(scale_box, boxes)))
            entries.append(Entry(name + SCALES, "float32", scale_shape(shape), scales))
            job.edges = [(at, edge) for at, edge in regions if blocks.hull(edge, shape) != edge]
            if lacking := without(disjoint(blocks.hull(edge, shape) for _, edge in job.edges), boxes):
                offers.append(Entry(PEAKS + name, "float32", shape, tuple(edge for _, edge in job.edges)))
                wants.append(Entry(PEAKS + name, "float32", shape, tuple(lacking)))

        nbytes = 0
        for lora in trained.loras.get(name, ()):
            for factor, needed, shared in _needs(lora, boxes, shape):
                held, like = _boxes(factor.shards), factor.shards[0]
                kind = factor.key, DTYPE_NAMES[like.tensor.dtype], like.global_shape
                nbytes += whole(like.global_shape).numel * like.tensor.itemsize
                if lacking := without(needed, held + factor.zeros):
                    wants.append(Entry(*kind, tuple(lacking)))
                if factor.split and held and (shared or without(held, needed) or lacking):
                    offers.append(Entry(*kind, held))
        if nbytes > room and batches[-1]:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(job)
        room -= nbytes
    return Recipe(ShardLayout(entries), batches, ShardLayout(offers), ShardLayout(wants))


def _boxes(shards: list[Shard]) -> tuple[Box, ...]:
    return tuple(shard.box for shard in shards if shard.tensor.numel())


def _needs(
    lora: Lora, boxes: tuple[Box, ...], shape: tuple[int, ...]
) -> Iterable[tuple[Factor, list[Box], bool]]:
    """The part of each factor that these boxes depend on, and whether other boxes of the weight do too."""
    if lora.expert is not None:
        boxes = tuple(box for box in boxes if 0 <= lora.expert - box.offset[0] < box.shape[0])
    for factor, own_dim in (lora.b, 0), (lora.a, 1):
        dim, other = (-1, -2) if own_dim ^ lora.transposed else (-2, -1)
        full = whole(factor.shards[0].global_shape)
        spans = (full.along(own_dim, box.offset[dim], box.offset[dim] + box.shape[dim]) for box in boxes)
        yield factor, disjoint(spans), any(box.shape[other] != shape[other] for box in boxes)
