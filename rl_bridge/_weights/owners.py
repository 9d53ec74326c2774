"""Finds the models that live in this process, since a state dict does not say which one it came from."""

import gc
import sys
import weakref
from typing import Any

import torch
from torch import nn

_ADAPTED = ("peft.peft_model", "PeftModel"), ("transformers.modeling_utils", "PreTrainedModel")
_KEPT = 8
_owners: "dict[frozenset[object], list[weakref.ref[nn.Module]]]" = {}  # by the memory of a mapping's factors


def memory(tensor: Any) -> tuple[int, ...]:
    """Equal for a parameter and its entry in a state dict. Empty for what has no memory of its own."""
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) not in (torch.Tensor, nn.Parameter) or local.layout is not torch.strided:
        return ()
    return (local.data_ptr(), *local.shape, *local.stride()) if local.data_ptr() else ()


def is_shared(tensor: Any) -> bool:
    """True for a parameter and its entry in a state dict, and not for a copy or for a view of one."""
    local = getattr(tensor, "_local_tensor", tensor)
    users = torch._C._storage_Use_Count(local.untyped_storage()._cdata) - 1  # one is this storage object
    return isinstance(tensor, nn.Parameter) or (users > 1 and local._base is None)


def live_models(*kinds: tuple[str, str]) -> list[Any]:
    """The instances of these classes, each given by its module and name, but for those that `gc.freeze` hides."""
    classes, unseen = set(), [getattr(sys.modules[at], name) for at, name in kinds if at in sys.modules]
    while unseen:
        classes.add(cls := unseen.pop())
        unseen += cls.__subclasses__()
    found = gc.get_referrers(*classes) if classes else []
    return [model for model in found if type(model) in classes and "_modules" in vars(model)]


def owners_of(factors: frozenset[object]) -> list[nn.Module]:
    """The outermost models that have some of this memory."""
    owners = [model for reference in _owners.get(factors, ()) if (model := reference()) is not None]
    if factors in _owners and len(owners) == len(_owners[factors]):
        return owners
    owners, inner = [], set[nn.Module]()
    for model in sorted(live_models(*_ADAPTED), key=lambda model: -len(list(model.modules()))):
        if model not in inner and any(memory(tensor) in factors for tensor in model.parameters()):
            owners.append(model)
            inner.update(model.modules())
    if len(_owners) >= _KEPT:
        _owners.clear()
    _owners[factors] = [weakref.ref(model) for model in owners]
    return owners
