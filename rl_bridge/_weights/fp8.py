"""Block-wise FP8 as transformers' fine-grained FP8 and DeepSeek's checkpoints have it."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import torch

from resilience import Box
from resilience._layout import BLOCK, FP8, SCALES, Shard, scale_box, scale_shape

from .resolving import resolve

Which: TypeAlias = bool | Callable[[str], bool]
_MAX = torch.finfo(FP8).max
# What FP8 checkpoints leave in full precision: embeddings, heads, routers, norms, and adapters.
_EXEMPT = re.compile(
    r"embed|norm|router|lora_|bias|(^|\.)(wte|wpe|lm_head|v_head|score|gate|shared_expert_gate|output_layer)(\.|$)"
    r"|^(output|head)\."
)


def chooser(which: Which) -> Callable[[str, torch.Tensor], bool]:
    """Whether to quantise a tensor. The default goes by name and rank alone, so that both sides agree."""
    if not (isinstance(which, bool) or callable(which)):
        raise TypeError(f"fp8 must be True, False or a function of the name, not {which!r}")

    def chosen(name: str, tensor: torch.Tensor) -> bool:
        if which is False or tensor.ndim < 2 or not tensor.is_floating_point() or name.endswith(SCALES):
            return False
        if callable(which):
            return bool(which(name))
        return (tensor.ndim == 2 or (tensor.ndim == 3 and "experts" in name)) and not _EXEMPT.search(name)

    return chosen


def fp8_destinations(
    weights: Mapping[str, torch.Tensor | Shard | Sequence[Shard]], fp8: Which = True
) -> dict[str, Shard | list[Shard]]:
    """Destinations for what `Publisher(fp8=fp8)` sends in place of these weights.

    Each quantised shard becomes an FP8 shard of the same box (one that is FP8 already is kept), and gains a
    shard of `<name>_scale_inv` for the blocks that it touches. Everything else is passed on.
    """
    if not isinstance(weights, Mapping):
        raise TypeError(f"fp8_destinations needs a mapping from name to shards, not {type(weights).__name__}")
    chosen, resolved = chooser(fp8), resolve(weights)
    made = dict(resolved)
    for name, shards in resolved.items():
        if chosen(name, shards[0].tensor):
            made[name] = [_values(shard) for shard in shards]
            if name + SCALES not in resolved:
                made[name + SCALES] = [_scales(shard) for shard in shards]
    return {name: shards[0] if len(shards) == 1 else shards for name, shards in made.items()}


def _values(shard: Shard) -> Shard:
    if shard.tensor.dtype is FP8:
        return shard
    return Shard(torch.zeros_like(shard.tensor, dtype=FP8), shard.global_shape, shard.offset)


def _scales(shard: Shard) -> Shard:
    box = scale_box(shard.box)
    scales = torch.ones(box.shape, dtype=torch.float32, device=shard.tensor.device)
    return Shard(scales, scale_shape(shard.global_shape), box.offset)


def hull(box: Box, shape: Sequence[int]) -> Box:
    """The elements of the blocks that a box touches."""
    for dim in (len(shape) - 2, len(shape) - 1):
        start, stop = box.offset[dim], box.offset[dim] + box.shape[dim]
        box = box.along(dim, start - start % BLOCK, min(stop + -stop % BLOCK, shape[dim]))
    return box


def regions(box: Box) -> Iterator[Box]:
    """Cut a box so that along each dimension a part is either whole blocks or inside one block."""
    rows, columns = len(box.shape) - 2, len(box.shape) - 1

    def spans(dim: int) -> Iterator[tuple[int, int]]:
        start, stop = box.offset[dim], box.offset[dim] + box.shape[dim]
        edges = {start, min(start + -start % BLOCK, stop), max(stop - stop % BLOCK, start), stop}
        return itertools.pairwise(sorted(edges))

    for down, across in itertools.product(spans(rows), spans(columns)):
        yield box.along(rows, *down).along(columns, *across)


def tiles(region: Box, limit: int) -> Iterator[Box]:
    """Cut a region along block edges into matrices of about `limit` elements."""
    *leading, height, width = region.shape
    across = min(width, max(limit // BLOCK**2, 1) * BLOCK)
    down = max(limit // across // BLOCK, 1) * BLOCK
    for *outer, row, column in itertools.product(
        *map(range, leading), range(0, height, down), range(0, width, across)
    ):
        offset = tuple(base + at for base, at in zip(region.offset, (*outer, row, column), strict=True))
        yield Box(offset, (*[1] * len(outer), min(down, height - row), min(across, width - column)))


def peaks(tile: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in each block of a tile, in float32."""
    return _blocked(tile.abs()).amax(-1).amax(-2).float()


def quantise(tile: torch.Tensor, largest: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    """Write a tile's FP8 values, and return the scales that turn them back."""
    # For a peak below 1e-36 the quotient overflows, and would turn the block's zeros into NaN.
    scales = torch.where(largest > 0, _MAX / largest, 1.0).clamp_(max=torch.finfo(torch.float32).max)
    scaled = _blocked(tile.to(torch.float32, copy=True)).mul_(scales[..., :, None, :, None])
    into.copy_(scaled.clamp_(-_MAX, _MAX).reshape(tile.shape))
    return 1.0 / scales


def _blocked(tile: torch.Tensor) -> torch.Tensor:
    *leading, height, width = tile.shape
    return tile.reshape(*leading, -(-height // BLOCK), min(height, BLOCK), -1, min(width, BLOCK))
