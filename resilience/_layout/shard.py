"""A local tensor with its place in the full one."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._errors import LayoutError
from .boxes import Box, whole


@dataclass(frozen=True, slots=True, eq=False, init=False)
class Shard:
    """A local tensor, and where it lies in the full tensor. The tensor may be any view."""

    tensor: torch.Tensor
    global_shape: tuple[int, ...]
    offset: tuple[int, ...]

    def __init__(self, tensor: torch.Tensor, global_shape: Sequence[int], offset: Sequence[int]) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"a shard needs a torch.Tensor, not {type(tensor).__name__}")
        object.__setattr__(self, "tensor", tensor)
        object.__setattr__(self, "global_shape", tuple(map(operator.index, global_shape)))
        object.__setattr__(self, "offset", tuple(map(operator.index, offset)))
        if not whole(self.global_shape).contains(self.box):
            raise LayoutError(
                f"a shard of shape {tuple(tensor.shape)} at offset {self.offset} "
                f"does not lie inside the global shape {self.global_shape}"
            )

    @property
    def box(self) -> Box:
        return Box(self.offset, tuple(self.tensor.shape))


# The slots' own setters, which a frozen dataclass leaves usable, are the quickest way in.
_set_tensor, _set_global_shape, _set_offset = (
    vars(Shard)[field].__set__ for field in ("tensor", "global_shape", "offset")
)


def unchecked_shard(tensor: torch.Tensor, global_shape: tuple[int, ...], offset: tuple[int, ...]) -> Shard:
    """A shard whose box is right by construction, made without the cost of checking it."""
    shard = object.__new__(Shard)
    _set_tensor(shard, tensor)
    _set_global_shape(shard, global_shape)
    _set_offset(shard, offset)
    return shard
