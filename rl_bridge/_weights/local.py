"""Checks that a tensor is memory that can be read and written in place."""

import torch
from torch import nn

from resilience import LayoutError

PLAIN = (torch.Tensor, nn.Parameter)
_STRIDED = torch.strided


def plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or an alias of it without its subclass."""
    if type(tensor) not in PLAIN:
        tensor = _without_subclass(name, tensor)
    if tensor.is_meta:
        raise LayoutError(f"{name!r} is on the meta device and has no values: load or materialise it first")
    if tensor.is_nested:
        raise LayoutError(f"{name!r} is a nested tensor: pass each of its parts under its own name")
    if tensor.layout is not _STRIDED:
        raise LayoutError(f"{name!r} has the layout {tensor.layout}: pass a dense tensor (`to_dense()`)")
    if tensor.is_quantized:
        raise LayoutError(f"{name!r} is quantized: pass its integers and its scales as plain tensors")
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise LayoutError(
            f"the storage of {name!r} has been freed: bring it back if it was offloaded, "
            "and under FSDP pass the module rather than parameters taken from it earlier"
        )
    return tensor


def _without_subclass(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        raise LayoutError(f"{name!r} is not initialised yet: run its lazy module once first")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise LayoutError(
            f"{name!r} is a {type(tensor).__name__}, a tensor subclass without plain storage: "
            "pass the plain tensors inside it"
        )
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)
