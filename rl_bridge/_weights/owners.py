"""Finds the models that live in this process, since a state dict does not say which one it came from."""

import gc
import sys
from typing import Any

import torch


def memory(tensor: Any) -> tuple[int, ...]:
    """Equal for a parameter and its entry in a state dict. Empty for what has no memory of its own."""
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout is not torch.strided:
        return ()
    return (local.data_ptr(), *local.shape, *local.stride()) if local.data_ptr() else ()


def live_models(*kinds: tuple[str, str]) -> list[Any]:
    """The instances of these classes, each given by its module and name, but for those that `gc.freeze` hides."""
    classes, unseen = set(), [getattr(sys.modules[at], name) for at, name in kinds if at in sys.modules]
    while unseen:
        classes.add(cls := unseen.pop())
        unseen += cls.__subclasses__()
    found = gc.get_referrers(*classes) if classes else []
    return [model for model in found if type(model) in classes and "_modules" in vars(model)]
