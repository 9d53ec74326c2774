"""What a trainer rank publishes: its shards by their final names, and the LoRA updates to merge into them."""

import math
from collections.abc import Callable, Collection, Container, Iterable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from resilience import LayoutError
from resilience._layout import Notes, Shard, unchecked_shard

from . import conversions, state_dicts
from . import peft as _peft
from .adapter_meaning import adapter_notes
from .conversions import Conversion, Named, full_shape
from .flat import Flat
from .lora import Lora, loras, refusal
from .names import Walk, is_a, of_pairs
from .rename import Renamer, renamed
from .resolving import Weights, not_empty, parts, prefixed, shards_of

_PROBED = 256


class Float32Shards(list[Shard]):
    """The shards of a tensor that its model keeps in float32, for an adapter that passes no module."""


class Trained(NamedTuple):
    """A trainer rank's weights, as shards by checkpoint name."""

    shards: dict[str, list[Shard]]
    loras: dict[str, list[Lora]]
    mostly_frozen: Callable[[], bool]
    notes: Notes
    float32: frozenset[str]  # those that the model keeps so in half precision


def trained(weights: Weights, rename: Renamer | None, *, merge: bool) -> Trained:
    found = _Collector(rename)
    adapted = False
    for part in (given := parts(_kept(weights))):
        if not isinstance(part, Walk):
            for prefix, named, conversion in state_dicts.split(part):
                found.add(prefix, named, conversion)
        elif not part.peft:
            found.add(part.prefix, part.tensors, conversions.of_walk(part), part.buffers)
        elif merge:
            found.add_merged(part)
        else:
            found.add_adapter(part)
            adapted = True
    if not (merge or adapted):
        raise LayoutError(
            'lora="adapter" needs a PEFT model, but these weights have no adapter; leave it out'
        )
    final = list(renamed(found.named, rename))
    shards = not_empty(shards_of(final), weights)
    found.float32.update(name for name, value in final if type(value) is Float32Shards)
    for name in found.loras:
        if (dtype := shards[name][0].tensor.dtype).itemsize < 2 or not dtype.is_floating_point:
            raise refusal(name, f"its base is quantised, to {dtype}")
    notes = adapter_notes((part for part in given if not (merge and isinstance(part, Walk))), rename)
    notes = replace(notes, buffers=tuple(sorted(found.buffers)))
    return Trained(shards, found.loras, found.mostly_frozen, notes, frozenset(found.float32))


class _Collector:
    """Gathers the tensors of several modules and mappings under checkpoint names."""

    def __init__(self, rename: Renamer | None) -> None:
        self.named: Named = []  # before renaming, unlike the next three
        self.loras: dict[str, list[Lora]] = {}
        self.buffers: set[str] = set()
        self.float32: set[str] = set()
        self._rename = rename or (lambda name: name)
        self._given: Named = []  # as the models have them
        self._merged_into: set[int] = set()

    def add(
        self,
        prefix: str,
        named: Named,
        conversion: Conversion,
        buffers: Iterable[str] = (),
        all_names: Container[str] = (),
    ) -> None:
        self.named += prefixed(prefix, conversion.apply(named, shards_of, all_names))
        self._given += named
        for final, names in (self.buffers, buffers), (self.float32, conversion.float32):
            final.update(
                filter(None, (self._rename(prefix + new) for n in names for new in conversion.names(n)))
            )

    def add_merged(self, walk: Walk) -> None:
        base, updates = _peft.merged(walk)
        conversion, weights = conversions.of_walk(base), dict(base.tensors)
        for name, lora in loras(updates, weights, dict(walk.tensors), conversion):
            if weight := self._rename(walk.prefix + name):
                earlier = self.loras.setdefault(weight, [])
                key = f"of adapter {len(earlier)} on {weight}"
                earlier.append(
                    lora._replace(b=lora.b._replace(key=f"B {key}"), a=lora.a._replace(key=f"A {key}"))
                )
        # A rank may have factors that others need, for a weight of which it has nothing.
        targets = {update.weight for update in updates}
        self.add(walk.prefix, base.tensors, conversion, base.buffers, targets)
        self._merged_into.update(id(weights[name]) for name in targets)

    def add_adapter(self, walk: Walk) -> None:
        own, strays = _peft.adapter(walk)
        self.named += prefixed(walk.prefix, own)
        if stray := next((name for name in strays if self._rename(walk.prefix + name)), None):
            raise LayoutError(
                f'{stray!r} is trained but is no part of the adapter, so lora="adapter" would leave '
                "generators with its old values: add it to modules_to_save, or leave it out with rename="
            )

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
