import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from resilience import LayoutError
from resilience._layout import Shard, unchecked_shard

from . import dtensor as _dtensor
from . import experts as _experts
from . import names as _names
from . import peft as _peft
from .fsdp import gathered_parameters
from .local import PLAIN, plain

Weights: TypeAlias = nn.Module | Sequence[nn.Module] | Mapping[str, torch.Tensor | Shard | Sequence[Shard]]


def resolve(weights: Weights, *, reshard: bool = False) -> dict[str, list[Shard]]:
    """This rank's shards by checkpoint name. Their tensors alias the live memory. Runs no collective.

    A caller that is about to write passes `reshard=True`. An FSDP2 module then lets go of its gathered
    copies, on which its next forward pass would otherwise run. A PEFT model stands for its adapter.
    """
    named = [
        pair
        for part in parts(weights)
        for pair in (part if not isinstance(part, _names.Walk) else _destinations(part, reshard))
    ]
    return not_empty(shards_of(named, reshard=reshard), weights)


def parts(weights: Weights) -> Sequence[_names.Walk | Iterable[tuple[str, Any]]]:
    if isinstance(weights, nn.Module):
        return [_names.of_module(weights)]
    if isinstance(weights, Mapping):
        return [_names.of_mapping(weights)]
    if isinstance(weights, list | tuple) and weights and all(isinstance(m, nn.Module) for m in weights):
        return [_names.of_module(stage) for stage in weights]
    raise TypeError(
        "weights must be an nn.Module, a list of them or a mapping from name to tensor, "
        f"not {type(weights).__name__}"
    )


def _destinations(walk: _names.Walk, reshard: bool) -> list[tuple[str, Any]]:
    if walk.peft:
        return _peft.adapter(walk)[0]
    return _experts.of_module(walk.root, walk.tensors, lambda packed: shards_of(packed, reshard=reshard))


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
            resolved[name] = [_whole(name, value)]
        elif isinstance(value, Shard):
            resolved[name] = [_checked(name, value)]
        elif isinstance(value, dtensor):
            if shards := _dtensor.shards(name, value):
                resolved[name] = shards
        elif isinstance(value, (list, tuple)):
            resolved[name] = _several(name, value)
        elif isinstance(value, torch.Tensor):
            resolved[name] = [_whole(name, value)]
        else:
            raise TypeError(
                f"{name!r} is of type {type(value).__name__}: "
                "pass a Tensor, a DTensor, a Shard or a list of Shards, or leave it out"
            )
    return resolved


def not_empty(resolved: dict[str, list[Shard]], weights: Weights) -> dict[str, list[Shard]]:
    if not resolved:
        raise LayoutError(
            f"there are no tensors in this {type(weights).__name__}: "
            "pass a module that has parameters, or a mapping that is not empty"
        )
    return resolved


def _whole(name: str, tensor: torch.Tensor) -> Shard:
    tensor = plain(name, tensor)
    shape = tuple(tensor.shape)
    return unchecked_shard(tensor, shape, (0,) * len(shape))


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
