"""Recognises a dict of weights that is as it was last time, without any Python for each tensor."""

import functools
import itertools
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from .._layout import Shard, ShardLayout
from .shard_buffer import ShardBuffer

_flat = itertools.chain.from_iterable
_ASPECTS: list[Callable[[torch.Tensor], object]] = [
    torch.Tensor.data_ptr,
    torch.Tensor.dim,
    torch.Tensor.is_neg,
]


class Glance(NamedTuple):
    """Enough about some tensors to tell cheaply that they are still the same ones."""

    tensors: list[torch.Tensor]
    signature: list[object]  # equal for the same names and boxes in the same memory; it keeps no tensor alive


def glance(weights: object) -> Glance | None:
    """None for weights that have to be looked at one by one, such as modules and DTensors."""
    if not isinstance(weights, dict):
        return None
    signature: list[object] = [list(weights)]
    values: list[Any] = list(weights.values())
    if (kinds := set(map(type, values))) == {list}:
        signature.append(list(map(len, values)))
        values = list(_flat(values))
        kinds = set(map(type, values))
    if kinds == {Shard}:
        signature += [list(map(attrgetter(field), values)) for field in ("global_shape", "offset")]
        values = list(map(attrgetter("tensor"), values))
        kinds = {torch.Tensor if kind is torch.nn.Parameter else kind for kind in set(map(type, values))}
    try:
        return Glance(values, signature + memory_of(values)) if kinds == {torch.Tensor} else None
    except RuntimeError:  # sparse or nested
        return None


def memory_of(tensors: list[torch.Tensor]) -> list[object]:
    """Equal for tensors that read the same memory in the same way."""
    # Flat, and without a container for each tensor: those would set off the garbage collector.
    sizes = [list(_flat(map(aspect, tensors))) for aspect in (torch.Tensor.size, torch.Tensor.stride)]
    dtypes = list(map(attrgetter("dtype"), tensors))
    aspects = (
        [*_ASPECTS, torch.Tensor.is_conj] if any(dtype.is_complex for dtype in set(dtypes)) else _ASPECTS
    )
    return [*sizes, dtypes, *(list(map(aspect, tensors)) for aspect in aspects)]


class Recall:
    """What a publisher made of some weights, to be used again while they look the same."""

    def __init__(self, seen: Glance, made: ShardBuffer) -> None:
        self._signature, self._layout = seen.signature, made.layout
        indices = {id(tensor): index for index, tensor in enumerate(seen.tensors)}
        self._indices = [indices.get(id(tensor), -1) for tensor in made.flat()]
        self._complete = -1 not in self._indices
        self._by_device = [indices.get(id(tensor), -1) for tensor in made.one_for_each_device]

    def again(self, seen: Glance) -> ShardBuffer | None:
        if not (self._complete and seen.signature == self._signature):
            return None
        same = _Listed(self._layout, list(map(seen.tensors.__getitem__, self._indices)))
        same.one_for_each_device = [seen.tensors[index] for index in self._by_device]
        return same


class _Listed(ShardBuffer):
    def __init__(self, layout: ShardLayout, flat: list[torch.Tensor]) -> None:
        self.layout, self._flat = layout, flat

    def flat(self) -> Iterable[torch.Tensor]:
        return self._flat

    @functools.cached_property
    def tensors(self) -> dict[str, list[torch.Tensor]]:  # type: ignore[override]
        rest = iter(self._flat)
        return {name: [next(rest) for _ in entry.boxes] for name, entry in self.layout.distinct.items()}
