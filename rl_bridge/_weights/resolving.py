"""From weights in any of their forms to shards."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from resilience import LayoutError
from resilience._layout import Shard, unchecked_shard

from . import conversions, state_dicts
from . import dtensor as _dtensor
from . import flat as _flat
from . import names as _names
from . import peft as _peft
from .conversions import Named
from .fsdp import gathered_parameters, storage
from .local import PLAIN, check_marks, plain
from .rename import Renamer, renamed

_Value: TypeAlias = torch.Tensor | Shard | Sequence[Shard] | nn.Module
Weights: TypeAlias = nn.Module | Sequence[nn.Module] | Mapping[str, _Value] | Iterable[tuple[str, _Value]]


def resolve(
    weights: Weights, *, reshard: bool = False, rename: Renamer | None = None
) -> dict[str, list[Shard]]:
    """This rank's shards by checkpoint name. Their tensors alias the live memory. Runs no collective.

    A caller that is about to write passes `reshard=True`. A sharded module then lets go of its gathered
    copies, on which its next forward pass would otherwise run. A PEFT model stands for its adapter.
    """
    named = [pair for part in parts(weights) for pair in _destinations(part, reshard)]
    return not_empty(shards_of(renamed(named, rename), reshard=reshard), weights)


def repeatable(weights: Weights) -> Weights:
    """`weights` in a form that can be read more than once."""
    return list(weights) if isinstance(weights, Iterator) else weights


def parts(weights: Weights) -> list[_names.Walk | Named]:
    """A walk for each module, and one list of all that is not in a module."""
    if isinstance(weights, nn.Module):
        return [_names.of_module(weights)]
    if isinstance(weights, torch.Tensor | str) or not isinstance(weights, Iterable):
        raise TypeError(
            "weights must be an nn.Module, a list of them, a mapping from name to tensor or an iterable of "
            f"(name, tensor), not {type(weights).__name__}"
        )
    items: list[Any] = list(weights.items() if isinstance(weights, Mapping) else weights)
    if items and all(isinstance(item, nn.Module) for item in items):
        return [_names.of_module(stage) for stage in items]
    walks: list[_names.Walk] = []
    loose: Named = []
    for name, value in _names.of_pairs(items):
        if isinstance(value, nn.Module):
            walks.append(_names.of_module(value, name and name.removesuffix(".") + "."))
        else:
            loose.append((name, value))
    return [*walks, loose] if loose else [*walks]


def prefixed(prefix: str, named: Named) -> Named:
    return [(prefix + name, value) for name, value in named] if prefix else named


def _destinations(part: _names.Walk | Named, reshard: bool) -> Named:
    if not isinstance(part, _names.Walk):
        groups = list(state_dicts.split(part))
    elif part.peft:
        return prefixed(part.prefix, _peft.adapter(part)[0])
    else:
        groups = [(part.prefix, part.tensors, conversions.of_walk(part))]
    shards = functools.partial(shards_of, reshard=reshard)
    return [pair for prefix, named, form in groups for pair in prefixed(prefix, form.apply(named, shards))]


def shards_of(named: Iterable[tuple[str, Any]], *, reshard: bool = False) -> dict[str, list[Shard]]:
    gathered = gathered_parameters()
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    resolved: dict[str, list[Shard]] = {}
    for name, value in named:
        if name in resolved:
            raise LayoutError(
                f"two tensors are called {name!r} once the names of their wrappers are removed: "
                "rename one, or leave it out"
            )
        if gathered and id(value) in gathered:
            value, group = gathered[id(value)]
            if reshard:
                group.reshard()
        if type(value) in PLAIN:
            shards = _tensor(name, value, reshard)
        elif isinstance(value, Shard):
            shards = [_checked(name, value)]
        elif isinstance(value, dtensor):
            shards = _dtensor.shards(name, value)
        elif isinstance(value, _flat.Flat):
            if reshard:
                _flat.reshard_fsdp1(value.handle)
            shards = _flat.shards(name, value)
        elif isinstance(value, (list, tuple)):
            shards = _several(name, value)
        elif isinstance(value, torch.Tensor):
            shards = _tensor(name, value, reshard)
        else:
            raise TypeError(
                f"{name!r} is of type {type(value).__name__}: "
                "pass a Tensor, a DTensor, a Shard, a list of Shards or a module, or leave it out"
            )
        if reshard and gathered:  # they may have been taken from the module before its forward pass
            for tensor in [value] if isinstance(value, dtensor) else [shard.tensor for shard in shards]:
                if owner := gathered.get(storage(tensor)):
                    owner.group.reshard()
        if shards:
            resolved[name] = shards
    return resolved


def not_empty(resolved: dict[str, list[Shard]], weights: Weights) -> dict[str, list[Shard]]:
    if not resolved:
        raise LayoutError(
            f"there are no tensors in this {type(weights).__name__}: "
            "pass a module that has parameters, or a mapping that is not empty"
        )
    return resolved


def _tensor(name: str, tensor: torch.Tensor, reshard: bool) -> list[Shard]:
    if fields := tensor.__dict__:
        check_marks(name, fields)
        if "ds_tensor" in fields:
            return _flat.shards(name, _flat.of_zero(name, tensor, reshard=reshard))
    tensor = plain(name, tensor)
    shape = tuple(tensor.shape)
    if shape == (0,) and name.endswith("weight"):
        raise LayoutError(
            f"{name!r} is an empty placeholder, as in the state dict of a ZeRO-3 model: "
            "pass the DeepSpeed engine or the module itself"
        )
    return [unchecked_shard(tensor, shape, (0,) * len(shape))]


def _checked(name: str, shard: Shard) -> Shard:
    tensor = plain(name, shard.tensor)
    return shard if tensor is shard.tensor else unchecked_shard(tensor, shard.global_shape, shard.offset)


def _several(name: str, shards: Sequence[Any]) -> list[Shard]:
    if not shards:
        raise LayoutError(f"{name!r} has an empty list of shards: leave the name out on this rank")
    first = shards[0]
    checked = []
    for shard in shards:
        if not isinstance(shard, Shard):
            raise TypeError(
                f"the list for {name!r} has an item of type {type(shard).__name__}: "
                "make each one an rl_bridge.Shard(tensor, global_shape, offset)"
            )
        if shard.global_shape != first.global_shape:
            raise LayoutError(
                f"the shards of {name!r} disagree on the global shape, {first.global_shape} and "
                f"{shard.global_shape}: give each the shape of the full tensor"
            )
        if shard.tensor.dtype is not first.tensor.dtype:
            raise LayoutError(
                f"the shards of {name!r} disagree on the dtype, {first.tensor.dtype} and "
                f"{shard.tensor.dtype}: give them the same one"
            )
        checked.append(_checked(name, shard))
    return checked
