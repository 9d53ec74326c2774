"""Parts of checkpoint tensors, and an engine's own tensors as views of them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from resilience import Box, LayoutError, split
from resilience._layout import Shard, check_rank

from .._weights import Views, Weights, of_experts, resolve, shards_of
from ._config import attention, check_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Part(NamedTuple):
    """One rank's boxes of a full tensor. Several lie end to end in the rank's tensor. A box may be empty."""

    global_shape: tuple[int, ...]
    boxes: tuple[Box, ...]

    @property
    def box(self) -> Box:
        """The only box."""
        if len(self.boxes) != 1:
            raise LayoutError(f"this part of a fused tensor has {len(self.boxes)} boxes: use its `boxes`")
        return self.boxes[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the rank's tensor."""
        along = _along(self)
        return tuple(
            sum(box.shape[dim] for box in self.boxes) if dim == along else size
            for dim, size in enumerate(self.boxes[0].shape)
        )


def _along(part: Part) -> int | None:
    first, last = part.boxes[0].offset, part.boxes[-1].offset
    return next((dim for dim in range(len(first)) if first[dim] != last[dim]), None)


def views(name: str, tensor: torch.Tensor, part: Part) -> list[Shard]:
    if tensor.shape != part.shape:
        raise LayoutError(
            f"{name!r} has the shape {tuple(tensor.shape)}, but this rank's part of {part.global_shape} is "
            f"{part.shape}: check the rank, the degrees and whether the tensor is transposed"
        )
    dim = _along(part)
    pieces = [tensor] if dim is None else tensor.detach().split([box.shape[dim] for box in part.boxes], dim)
    return [Shard(t, part.global_shape, box.offset) for t, box in zip(pieces, part.boxes, strict=True)]


def part_of(layout: Mapping[str, Part], name: str) -> Part:
    if name not in layout:
        raise LayoutError(f"this rank's layout has no {name!r}: check the name, the stage and the expert")
    return layout[name]


def fused(
    tensor: torch.Tensor, names: Sequence[str], layout: Mapping[str, Part], *, dim: int = 0
) -> dict[str, list[Shard]]:
    """Views of a tensor in which this rank's parts of `names` lie end to end, such as QKV or gate and up."""
    _check_names(names)
    shapes = [part_of(layout, name).shape for name in names]
    if not all(len(shape) == tensor.ndim and -tensor.ndim <= dim < tensor.ndim for shape in shapes) or (
        sum(shape[dim] for shape in shapes) != tensor.shape[dim]
    ):
        raise LayoutError(
            f"this rank's parts of {', '.join(names)} have the shapes {shapes}, which do not add up to "
            f"{tuple(tensor.shape)} along dimension {dim}: check the rank, the degrees and `dim`"
        )
    pieces = tensor.detach().split([shape[dim] for shape in shapes], dim)
    return {name: views(name, piece, layout[name]) for name, piece in zip(names, pieces, strict=True)}


def interleaved_qkv(
    tensor: torch.Tensor, names: Sequence[str], config: "PreTrainedConfig", rank: int, world_size: int
) -> dict[str, list[Shard]]:
    """Views of a QKV weight or bias in Megatron's order: for each KV head its query heads, key and value.

    `names` are those of Q, K and V. Ranks hold whole groups, or equal rows where they outnumber the groups.
    """
    _check_names(names)
    if len(names) != 3:
        raise LayoutError(f"give three names, of Q, K and V in that order, not {len(names)}")
    check_rank(rank, world_size)
    heads, groups, head_dim = attention(config)
    sizes = (heads // groups * head_dim, head_dim, head_dim)
    stride = sum(sizes)
    rows = split(groups * stride, world_size, stride if world_size <= groups else 1)[rank]
    if tensor.shape[:1] != (len(rows),):
        raise LayoutError(
            f"the tensor for {names[0]!r} has the shape {tuple(tensor.shape)}, but rank {rank} of {world_size} "
            f"holds {len(rows)} of the {groups * stride} interleaved rows: check the config and the degree"
        )
    rest = tensor.shape[1:]
    shard = Shard(tensor, (groups * stride, *rest), (rows.start, *(0 for _ in rest)))
    return Views.of_rows(names, sizes, rest, groups).of([shard])


def padded_vocab(tensor: torch.Tensor, vocab_size: int, rank: int, world_size: int) -> Shard:
    """The real rows of an embedding or head that was padded at its end and then split equally."""
    check_rank(rank, world_size)
    if not tensor.ndim or not 0 < vocab_size <= len(tensor) * world_size:
        raise LayoutError(
            f"{world_size} tensors of shape {tuple(tensor.shape)} cannot hold a vocabulary of {vocab_size}: "
            "give the checkpoint's vocab_size and the tensor-parallel degree"
        )
    start, rest = min(rank * len(tensor), vocab_size), tensor.shape[1:]
    return Shard(tensor.detach()[: vocab_size - start], (vocab_size, *rest), (start, *(0 for _ in rest)))


def unpack_experts(weights: Weights, config: "PreTrainedConfig") -> dict[str, list[Shard]]:
    """Weights whose experts are packed, as views that name them one by one."""
    check_config(config)
    shards = resolve(weights)
    conversion = of_experts(config, {name: parts[0].global_shape for name, parts in shards.items()})
    return shards_of(conversion.apply(list(shards.items()))) if conversion.views else shards


def _check_names(names: Sequence[str]) -> None:
    if isinstance(names, str) or not names or len(set(names)) != len(names):
        raise LayoutError(f"names must be a list of different checkpoint names, not {names!r}")
