"""Checkpoint names: what a model's tensors would be called without its wrappers."""

import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import nn

from resilience import LayoutError

from .flat import Flat, of_fsdp1
from .local import MEGATRON

Named: TypeAlias = list[tuple[str, Any]]
_FSDP1 = "_fsdp_wrapped_module"
# Where each wrapper class is defined, and the attribute under which it keeps the model.
_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch.nn.parallel.data_parallel", "DataParallel", "module"),
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", _FSDP1),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "module"),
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
class Source:
    """The tensors of one module or mapping, under its own names, and what else a pass over a module finds."""

    root: Any  # the module, or None for a mapping
    prefix: str = ""  # goes before the names once they are a checkpoint's
    tensors: Named = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)  # the names of those among them
    peft: Named = field(default_factory=list)  # PEFT's own modules, by prefix
    configured: Named = field(default_factory=list)  # modules that have a `config`

    def prefixed(self, named: Named) -> Named:
        return [(self.prefix + name, value) for name, value in named] if self.prefix else named


def is_a(cls: type, module: str, name: str) -> bool:
    """`issubclass` without the import: a class whose module is not loaded has no subclasses."""
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


def of_module(root: nn.Module, prefix: str = "") -> Source:
    """Parameters and persistent buffers, tied ones under each of their names.

    `state_dict()` takes several times as long, and its hooks may gather or copy.
    """
    source = Source(root, prefix)
    _walk(root, "", source, {})
    return source


def _walk(
    module: nn.Module, prefix: str, source: Source, flattened: dict[nn.Module, dict[str, Flat]]
) -> None:
    """`flattened` has the parameters that the FSDP1 units met so far have taken from their modules."""
    fields, found = module.__dict__, source.tensors
    parameters = fields["_parameters"]
    if module in flattened:
        parameters = {**parameters, "_flat_param": None, **flattened[module]}
    if parameters:
        for name, tensor in parameters.items():
            if tensor is not None:
                found.append((prefix + name, tensor))
    if buffers := fields["_buffers"]:
        for name, tensor in buffers.items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                found.append((prefix + name, tensor))
                source.buffers.append(prefix + name)
    if "config" in fields:
        source.configured.append((prefix, module))
    if children := fields["_modules"]:
        cls: type = type(module)
        wrapped, is_peft = _role(cls)
        if is_peft:
            source.peft.append((prefix, module))
        elif "v_head" in children:  # TRL's value-head wrapper, and the copies that other trainers keep of it
            wrapped = "pretrained_model"
        elif wrapped is _FSDP1 and fields["_handle"] is not None:
            flattened.setdefault(children[_FSDP1], {})
            for owner, name, flat in of_fsdp1(prefix, fields["_handle"]):
                flattened.setdefault(owner, {})[name] = flat
        for name, child in children.items():
            if child is not None:
                _walk(child, prefix if name == wrapped else f"{prefix}{name}.", source, flattened)


@functools.lru_cache(maxsize=4096)
def _role(cls: type) -> tuple[str | None, bool]:
    """The attribute under which a wrapper keeps the model, and whether the class is one of PEFT's."""
    if is_a(cls, "megatron.core.transformer.module", "MegatronModule"):
        raise LayoutError(
            f"a Megatron {cls.__name__} holds one rank's fused weights under names of its own: {MEGATRON}"
        )
    wrapped = next((attribute for module, name, attribute in _WRAPPERS if is_a(cls, module, name)), None)
    return wrapped, any(is_a(cls, *where) for where in _PEFT)


def of_pairs(pairs: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    compiled, checkpointed = _UNAMBIGUOUS
    for pair in pairs:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise TypeError(
                f"weights has an item of type {type(pair).__name__} where a (name, tensor) is needed: "
                "pass the module, or its named_parameters()"
            )
        name, value = pair
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is of type {type(name).__name__}: name each tensor by a str")
        if compiled in name or checkpointed in name:
            *path, last = name.split(".")
            name = ".".join([*(part for part in path if part not in _UNAMBIGUOUS), last])
        yield name, value
