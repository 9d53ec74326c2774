"""Checkpoint names: what a model's tensors would be called without its wrappers."""

import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from resilience import LayoutError

# Where each wrapper class is defined, and the attribute under which it keeps the model.
_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch.nn.parallel.data_parallel", "DataParallel", "module"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)
# A name alone cannot tell DDP's `module` from a user's own attribute.
_UNAMBIGUOUS = ("_orig_mod", "_checkpoint_wrapped_module")
_PEFT = (
    ("peft.peft_model", "PeftModel"),
    ("peft.mixed_model", "PeftMixedModel"),
    ("peft.tuners.tuners_utils", "BaseTuner"),
    ("peft.tuners.tuners_utils", "BaseTunerLayer"),
    ("peft.utils.other", "AuxiliaryTrainingWrapper"),
)


@dataclass
class Walk:
    root: nn.Module
    tensors: list[tuple[str, Any]] = field(default_factory=list)
    peft: list[tuple[str, Any]] = field(default_factory=list)  # PEFT's own modules, by prefix


def is_a(cls: type, module: str, name: str) -> bool:
    """`issubclass` without the import: a class whose module is not loaded has no subclasses."""
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


def of_module(root: nn.Module) -> Walk:
    """Parameters and persistent buffers, tied ones under each of their names.

    `state_dict()` takes several times as long, and its hooks may gather or copy.
    """
    walk = Walk(root)
    _walk(root, "", walk.tensors, walk.peft)
    return walk


def _walk(module: nn.Module, prefix: str, found: list[tuple[str, Any]], peft: list[tuple[str, Any]]) -> None:
    fields = module.__dict__
    if parameters := fields["_parameters"]:
        for name, tensor in parameters.items():
            if tensor is not None:
                found.append((prefix + name, tensor))
    if buffers := fields["_buffers"]:
        for name, tensor in buffers.items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                found.append((prefix + name, tensor))
    if children := fields["_modules"]:
        cls: type = type(module)
        wrapped, is_peft = _role(cls)
        if is_peft:
            peft.append((prefix, module))
        elif "v_head" in children:  # TRL's value-head wrapper, and the copies that other trainers keep of it
            wrapped = "pretrained_model"
        for name, child in children.items():
            if child is not None:
                _walk(child, prefix if name == wrapped else f"{prefix}{name}.", found, peft)


@functools.lru_cache(maxsize=4096)
def _role(cls: type) -> tuple[str | None, bool]:
    """The attribute under which a wrapper keeps the model, and whether the class is one of PEFT's."""
    if is_a(cls, "torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"):
        raise LayoutError(
            "FullyShardedDataParallel (FSDP1) flattens its parameters, so they have no place in a "
            "checkpoint: shard the model with fully_shard, or pass a state dict of DTensors"
        )
    wrapped = next((attribute for module, name, attribute in _WRAPPERS if is_a(cls, module, name)), None)
    return wrapped, any(is_a(cls, *where) for where in _PEFT)


def of_mapping(weights: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    compiled, checkpointed = _UNAMBIGUOUS
    for name, value in weights.items():
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is of type {type(name).__name__}: name each tensor by a str")
        if compiled in name or checkpointed in name:
            *path, last = name.split(".")
            name = ".".join([*(part for part in path if part not in _UNAMBIGUOUS), last])
        yield name, value
