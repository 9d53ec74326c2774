"""From one named value, of whatever kind, to its shards."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from resilience import LayoutError
from resilience._layout import Shard, unchecked_shard

from . import dtensor, flat
from .fsdp import gathered_parameters, storage
from .local import PLAIN, check_marks, plain


def shards_of(named: Iterable[tuple[str, Any]], *, reshard: bool = False) -> dict[str, list[Shard]]:
    gathered = gathered_parameters()
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    resolved: dict[str, list[Shard]] = {}
    for name, value in named:
        if name in resolved:
            raise LayoutError(
                f"two tensors are called {name!r} once the names of their wrappers are removed: "
                "rename one, or leave it out"
            )
        if gathered and id(value) in gathered:
            value = gathered[id(value)].sharded
        if type(value) in PLAIN:  # the usual case, for which `isinstance` is slow
            shards = _tensor(name, value, reshard)
        elif isinstance(value, Shard):
            shards = [_checked(name, value)]
        elif isinstance(value, distributed):
            shards = dtensor.shards(name, value)
        elif isinstance(value, flat.Flat):
            if reshard:
                flat.reshard_fsdp1(value.handle)
            shards = flat.shards(name, value)
        elif isinstance(value, (list, tuple)):
            shards = _several(name, value)
        elif isinstance(value, torch.Tensor):
            shards = _tensor(name, value, reshard)
        else:
            raise TypeError(
                f"{name!r} is of type {type(value).__name__}: "
                "pass a Tensor, a DTensor, a Shard, a list of Shards or a module, or leave it out"
            )
        if reshard and gathered:  # by memory, since a value may have been taken before the forward pass
            for tensor in [value] if isinstance(value, distributed) else [shard.tensor for shard in shards]:
                if owner := gathered.get(storage(tensor)):
                    owner.group.reshard()
        if shards:
            resolved[name] = shards
    return resolved


def _tensor(name: str, tensor: torch.Tensor, reshard: bool) -> list[Shard]:
    if fields := tensor.__dict__:
        check_marks(name, fields)
        if "ds_tensor" in fields:
            return flat.shards(name, flat.of_zero(name, tensor, reshard=reshard))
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
