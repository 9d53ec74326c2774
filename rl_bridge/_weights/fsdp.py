"""FSDP2 modules that hold gathered copies in place of their parameters.

The optimizer updates only the sharded parameters, so a gathered copy may be stale or of a narrower dtype.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class Gathered(NamedTuple):
    """An FSDP2 parameter that is unsharded at present."""

    sharded: torch.Tensor
    group: Any  # the FSDPParamGroup that owns both


def gathered_parameters() -> dict[int, Gathered]:
    """What each gathered parameter in this process stands for, by its `id` and by the `storage` of that."""
    found = {}
    for group in _groups():
        if not group.is_sharded:
            for parameter in group.fsdp_params:
                owner = parameter._module_info
                copy = getattr(owner.module, owner.param_name)
                sharded = parameter.sharded_param
                found[id(copy)] = found[storage(sharded)] = Gathered(sharded, group)
    return found


def storage(tensor: torch.Tensor) -> int:
    """The same for a sharded parameter and all views of its local part, even where that is empty."""
    return int(getattr(tensor, "_local_tensor", tensor).untyped_storage()._cdata)


def any_gathered() -> bool:
    return any(not group.is_sharded for group in _groups())


def made_by_fsdp(spec: Any) -> bool:
    """Whether a parameter that FSDP2 has sharded has this DTensor spec."""
    specs = (parameter.sharded_param._spec for group in _groups() for parameter in group.fsdp_params)
    return any((s.shape, s.placements, s.mesh) == (spec.shape, spec.placements, spec.mesh) for s in specs)


def _groups() -> Iterator[Any]:
    """From FSDP's own registry, because the caller may pass only a part of the module that was sharded."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for reference in list(registry._module_state_mapping.values()) if registry else ():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        if groups is None:  # older versions of torch have at most one
            groups = [getattr(state, "_fsdp_param_group", None)]
        yield from (group for group in groups if group is not None)
