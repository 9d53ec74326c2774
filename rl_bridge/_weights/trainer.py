"""What a trainer rank publishes: its shards by their final names, and the LoRA updates to merge into them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from resilience import LayoutError
from resilience._layout import Shard

from . import experts as _experts
from . import peft as _peft
from .flat import Flat
from .fsdp import gathered_parameters
from .names import Walk, of_pairs
from .rename import Renamer, renamed
from .resolving import Weights, not_empty, parts, prefixed, shards_of


class Factor(NamedTuple):
    key: str  # the same on every rank
    shards: list[Shard]
    split: bool  # over several ranks, so another may need what this one has


class Lora(NamedTuple):
    b: Factor
    a: Factor
    scale: float
    transposed: bool
    rounded: bool  # to the weight's dtype before it is added


class Trained(NamedTuple):
    shards: dict[str, list[Shard]]
    loras: dict[str, list[Lora]]
    mostly_frozen: Callable[[], bool]
    buffers: frozenset[str]  # the names of modules' buffers, which may differ between ranks


def trained(weights: Weights, rename: Renamer | None, *, merge: bool) -> Trained:
    named: list[tuple[str, Any]] = []
    loras: dict[str, list[Lora]] = defaultdict(list)
    given: list[tuple[str, Any]] = []  # as the model has them, less the weights that are merged into
    moving: list[Any] = []
    buffers: set[int] = set()
    adapted = False
    for part in parts(_kept(weights) if isinstance(weights, Iterator) else weights):
        if not isinstance(part, Walk):
            named += part
            given += part
            continue
        if part.buffers:
            buffers.update(map(id, map(dict(part.tensors).get, part.buffers)))
        if not part.peft:
            named += prefixed(part.prefix, _experts.of_module(part.root, part.tensors, shards_of))
            given += part.tensors
        elif merge:
            base, updates = _peft.merged(part)
            named += prefixed(part.prefix, _experts.of_module(part.root, base, shards_of))
            targets = {update.weight for update in updates}
            given += [pair for pair in base if pair[0] not in targets]
            moving += [tensor for name, tensor in base if name in targets]
            # A model with packed experts has other checkpoint names for some of its other tensors too.
            known = _experts.of_module(part.root, [(update.weight, None) for update in updates], shards_of)
            updates = [
                u._replace(weight=part.prefix + name) for u, (name, _) in zip(updates, known, strict=True)
            ]
            _collect(dict(part.tensors), updates, rename, loras)
        else:
            own, strays = _peft.adapter(part)
            named, adapted = named + prefixed(part.prefix, own), True
            if stray := next((name for name in strays if not rename or rename(part.prefix + name)), None):
                raise LayoutError(
                    f'{stray!r} is trained but is no part of the adapter, so lora="adapter" would leave '
                    "generators with its old values: add it to modules_to_save, or leave it out with rename="
                )
    if not (merge or adapted):
        raise LayoutError(
            'lora="adapter" needs a PEFT model, but these weights have no adapter; leave it out'
        )
    named = renamed(named, rename)
    shards = not_empty(shards_of(named), weights)
    for name, updates_of_it in loras.items():
        _check(name, shards.get(name), updates_of_it)
    buffer_names = frozenset(name for name, value in named if id(value) in buffers)
    return Trained(shards, loras, lambda: _mostly_frozen(given, moving), buffer_names)


def _kept(stream: Iterator[Any]) -> list[tuple[str, Any]]:
    """A stream may put each tensor where the last one was, so all but parameters are copied as they come."""
    kept = []
    for name, value in of_pairs(stream):
        if type(value) is torch.Tensor:
            value = shards_of([(name, value)])[name][0].tensor.detach().to("cpu", copy=True)
        kept.append((name, value))
    return kept


def _mostly_frozen(given: list[tuple[str, Any]], moving: list[Any]) -> bool:
    """Not so for a model that is all frozen: that is a copy, such as a moving average, updated in another way."""
    parameters = {id(value): value for _, value in given if isinstance(value, nn.Parameter | Flat)}.values()
    frozen = sum(_size(p) for p in parameters if not p.requires_grad)
    trained = sum(_size(p) for p in parameters if p.requires_grad) + sum(map(_size, moving))
    return 0 < trained <= frozen


def _size(parameter: Any) -> int:
    return math.prod(getattr(parameter, "ds_shape", parameter.shape))


def _collect(
    tensors: dict[str, Any],
    updates: list[_peft.Update],
    rename: Renamer | None,
    loras: dict[str, list[Lora]],
) -> None:
    if lost := next((name for u in updates for name in (u.b, u.a) if name not in tensors), None):
        raise LayoutError(f"the LoRA factor {lost!r} is not a parameter of the model, so it cannot be merged")
    shards = shards_of({name: tensors[name] for u in updates for name in (u.b, u.a)}.items())
    gathered = gathered_parameters()

    def factor(name: str, key: str) -> Factor:
        tensor: Any = gathered[id(tensors[name])].sharded if id(tensors[name]) in gathered else tensors[name]
        placements = enumerate(getattr(tensor, "placements", ()))
        split = any(not p.is_replicate() and tensor.device_mesh.size(dim) > 1 for dim, p in placements)
        split = split or isinstance(tensor, Flat) or hasattr(tensor, "ds_tensor")
        return Factor(key, shards[name], split)

    for update in updates:
        if weight := rename(update.weight) if rename else update.weight:
            key = f"of adapter {len(loras[weight])} on {weight}"
            b, a = factor(update.b, f"B {key}"), factor(update.a, f"A {key}")
            loras[weight].append(Lora(b, a, update.scale, update.transposed, update.rounded))


def _check(name: str, shards: list[Shard] | None, loras: list[Lora]) -> None:
    for lora in loras:
        shape = (lora.b.shards[0].global_shape[0], lora.a.shards[0].global_shape[1])
        shape = shape[::-1] if lora.transposed else shape
        if shards is None:
            fault = "its base layer has no such parameter"
        elif (dtype := shards[0].tensor.dtype).itemsize < 2 or not dtype.is_floating_point:
            fault = f"its base is quantised, to {dtype}"
        elif shards[0].global_shape != shape:
            fault = f"its base has the shape {shards[0].global_shape}, but the update {shape}"
        else:
            continue
        raise LayoutError(
            f'cannot merge the LoRA of {name!r}: {fault}; publish the adapter alone with lora="adapter"'
        )
