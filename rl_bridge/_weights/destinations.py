"""The generator's side of FP8."""

from collections.abc import Mapping, Sequence

import torch

from resilience._layout import FP8, SCALES, Shard, scale_box, scale_shape

from .fp8 import Which, chooser
from .resolving import resolve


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
