"""Block-wise FP8 as transformers' fine-grained FP8 and DeepSeek's checkpoints have it."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch

from resilience import Box
from resilience._layout import BLOCK, FP8, SCALES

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
