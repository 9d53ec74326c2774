"""What a trainer rank publishes: its shards by their final names, and the LoRA updates to merge into them."""

import math
from collections.abc import Collection, Container, Iterable
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from resilience import LayoutError
from resilience._layout import Shard, unchecked_shard

from . import conversions, peft
from .adapter_meaning import adapter_notes
from .conversions import Conversion, full_shape
from .flat import Flat
from .lora import Lora, loras
from .names import Named, Source, is_a, of_pairs
from .rename import Renamer, renamed
from .resolving import Weights, not_empty, sources, with_conversions
from .shards import shards_of

_PROBED = 256


class Float32Shards(list[Shard]):
    """The shards of a tensor that its model keeps in float32, for an adapter that passes no module."""


class Trained:
    """A trainer rank's weights, as shards by their final names."""

    def __init__(self, weights: Weights, rename: Renamer | None, *, merge: bool) -> None:
        self.loras: dict[str, list[Lora]] = {}
        self.float32: set[str] = set()  # those that the model keeps so in half precision
        self._buffers: set[str] = set()
        self._rename = rename or (lambda name: name)
        self._given: Named = []  # as the models have them
        self._merged_into: set[int] = set()

        given, named = sources(_kept(weights)), []
        if not (merge or any(source.peft for source in given)):
            raise LayoutError(
                'lora="adapter" needs a PEFT model, but these weights have no adapter; leave it out'
            )
        for source in given:
            if source.peft:
                named += self._merged(source) if merge else self._adapter(source)
                continue
            for part, conversion in with_conversions(source):
                named += self._converted(part, conversion)
        named = renamed(named, rename)
        self.shards = not_empty(shards_of(named), weights)
        self.float32.update(name for name, value in named if type(value) is Float32Shards)
        for name in self.loras:
            if (dtype := self.shards[name][0].tensor.dtype).itemsize < 2 or not dtype.is_floating_point:
                raise peft.unmergeable(name, f"its base is quantised, to {dtype}")
        notes = adapter_notes((source for source in given if not (merge and source.peft)), rename)
        self.notes = replace(notes, buffers=tuple(sorted(self._buffers)))

    def _converted(self, source: Source, conversion: Conversion, all_names: Container[str] = ()) -> Named:
        self._given += source.tensors
        for final, names in (self._buffers, source.buffers), (self.float32, conversion.float32):
            saved = (source.prefix + new for name in names for new in conversion.names(name))
            final.update(filter(None, map(self._rename, saved)))
        return source.prefixed(conversion.apply(source.tensors, all_names=all_names))

    def _merged(self, source: Source) -> Named:
        base, updates = peft.merged(source)
        conversion, targets = conversions.of_source(base), {update.weight for update in updates}
        self.loras |= loras(updates, base, source, conversion, self._rename)
        self._merged_into.update(id(tensor) for name, tensor in base.tensors if name in targets)
        # A rank may have factors that others need, for a weight of which it has nothing.
        return self._converted(base, conversion, all_names=targets)

    def _adapter(self, source: Source) -> Named:
        own, strays = peft.adapter(source)
        if stray := next((name for name in strays if self._rename(source.prefix + name)), None):
            raise LayoutError(
                f'{stray!r} is trained but is no part of the adapter, so lora="adapter" would leave '
                "generators with its old values: add it to modules_to_save, or leave it out with rename="
            )
        return source.prefixed(own)

    def mostly_frozen(self) -> bool:
        """Not so for a model that is all frozen: that is a copy, such as a moving average, updated in another way."""
        frozen = moving = 0
        for value in {id(v): v for _, v in self._given if isinstance(v, nn.Parameter | Flat)}.values():
            if value.requires_grad or id(value) in self._merged_into:
                moving += math.prod(full_shape(value))
            else:
                frozen += math.prod(full_shape(value))
        return 0 < moving <= frozen


def _kept(weights: Weights) -> Weights:
    """A stream may put each tensor where the last one was, so all but parameters are copied as they come."""
    if isinstance(weights, nn.Module | Collection) or not isinstance(weights, Iterable):
        return weights
    pairs, probes = [], []
    for name, value in of_pairs(weights):
        pairs.append((name, _copied(name, value)))
        if isinstance(value, nn.Parameter):
            probes.append((name, value, _probe(value)))
    for name, value, before in probes:
        if not torch.equal(before, _probe(value)):
            raise LayoutError(
                f"the stream changed the parameter {name!r} after yielding it, as unmerging an adapter does: "
                "yield parameter.detach(), which is copied at once"
            )
    return pairs


def _probe(parameter: torch.Tensor) -> torch.Tensor:
    """The bytes of a few of its local elements, read on the caller's CUDA stream, which a `Sample` is not."""
    flat = getattr(parameter, "_local_tensor", parameter).detach().reshape(-1)
    if type(flat) is not torch.Tensor or flat.is_meta or not flat.untyped_storage().nbytes():
        return torch.empty(0)
    return flat[:: len(flat) // _PROBED + 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _copied(name: str, value: Any) -> Any:
    if isinstance(value, nn.Parameter | nn.Module):
        return value
    if is_a(type(value), "torch.distributed.tensor", "DTensor"):  # stays one, as a state dict has it
        return type(value)(_copied(name, value._local_tensor.detach()), value._spec, requires_grad=False)
    copies = [
        unchecked_shard(shard.tensor.detach().to("cpu", copy=True), shard.global_shape, shard.offset)
        for shard in shards_of([(name, value)])[name]
    ]
    if type(value) is Float32Shards:
        return Float32Shards(copies)
    return copies[0].tensor if isinstance(value, torch.Tensor) else copies
