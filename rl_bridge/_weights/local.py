"""Checks that a tensor is memory that can be read and written in place."""

import torch
from torch import nn

from resilience import LayoutError

PLAIN = (torch.Tensor, nn.Parameter)
_STRIDED = torch.strided
MEGATRON = "pass rl_bridge.megatron.shards(model, hf_config)"
_SPLIT = f"for a Megatron model {MEGATRON}, and otherwise an rl_bridge.Shard(tensor, global_shape, offset)"
_FSDP1 = "is flattened by FSDP1: pass the FullyShardedDataParallel module itself"
_BITSANDBYTES = (
    "is quantised by bitsandbytes, and its codes mean nothing without their scales: "
    'publish the adapter alone with lora="adapter", or a dequantised copy'
)
# The attributes by which libraries mark a parameter whose values are not those of the full tensor.
_MARKS = {
    "tensor_model_parallel": f"is one rank's part of a tensor-parallel weight: {_SPLIT}",
    "allreduce": f"belongs to this rank's share of the experts: {_SPLIT}",
    "_fsdp_flattened": _FSDP1,
    "_is_flat_param": _FSDP1,
    "quant_state": _BITSANDBYTES,
    "SCB": _BITSANDBYTES,
}


def check_marks(name: str, attributes: dict[str, object]) -> None:
    for mark in sorted(_MARKS.keys() & attributes.keys()):
        harmless = mark == "allreduce"  # experts have allreduce=False
        if attributes[mark] is not None and attributes[mark] is not harmless:
            raise LayoutError(f"{name!r} {_MARKS[mark]}")


def plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or an alias of it without its subclass."""
    if type(tensor) not in PLAIN:
        tensor = _without_subclass(name, tensor)
    if tensor.is_meta:
        raise LayoutError(
            f"{name!r} is on the meta device and has no values: load or materialise it first, "
            "with no device_map that offloads it"
        )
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
    if type(tensor).__name__ == "WeightWithDynamicFloat8CastTensor":
        return plain(name, vars(tensor)["_tensor"])  # torchao casts it only for FSDP's all-gather
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise LayoutError(
            f"{name!r} is a {type(tensor).__name__}, a tensor subclass without plain storage: "
            "pass the plain tensors inside it"
        )
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)
