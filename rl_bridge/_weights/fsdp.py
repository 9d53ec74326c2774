"""FSDP2 modules that hold gathered copies in place of their parameters.

The optimizer updates only the sharded parameters, so a gathered copy may be stale or of a narrower dtype.
"""

import sys
from typing import Any, NamedTuple

import torch


class Gathered(NamedTuple):
    sharded: torch.Tensor
    group: Any  # the FSDPParamGroup that owns both


def gathered_parameters() -> dict[int, Gathered]:
    """What each gathered parameter in this process stands for, by its `id`.

    FSDP's own registry is asked, because the caller may pass only a part of the module that was sharded.
    """
    registry = sys.modules.get("torch.distributed._composable_state")
    if registry is None:
        return {}
    found = {}
    for reference in list(registry._module_state_mapping.values()):
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        if groups is None:  # older versions of torch have at most one
            groups = [getattr(state, "_fsdp_param_group", None)]
        for group in groups:
            if group is not None and not group.is_sharded:
                for parameter in group.fsdp_params:
                    owner = parameter._module_info
                    copy = getattr(owner.module, owner.param_name)
                    found[id(copy)] = Gathered(parameter.sharded_param, group)
    return found
