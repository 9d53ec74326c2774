"""Parameters that are split as flat ranges of their elements: by DeepSpeed's ZeRO-3 and by FSDP1."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from resilience import Box, LayoutError
from resilience._layout import Shard, unchecked_shard

from .local import plain


class Flat(NamedTuple):
    """One rank's elements of a parameter: those from `start` on, in row-major order."""

    local: torch.Tensor
    shape: tuple[int, ...]
    start: int
    requires_grad: bool
    handle: Any = None  # FSDP1's, for the unit that owns the parameter


def shards(name: str, flat: Flat) -> list[Shard]:
    """No shard at all only for a scalar that another rank holds, because a scalar cannot be empty."""
    local, shape = plain(name, flat.local), flat.shape
    if not local.numel():
        origin = (0,) * len(shape)
        return [unchecked_shard(local.view(origin), shape, origin)] if shape else []
    boxes = flat_boxes(shape, flat.start, flat.start + local.numel())
    parts = local.split([box.numel for box in boxes])
    return [
        unchecked_shard(p.view(box.shape), shape, box.offset) for p, box in zip(parts, boxes, strict=True)
    ]


@functools.lru_cache(maxsize=4096)
def flat_boxes(shape: tuple[int, ...], start: int, stop: int) -> tuple[Box, ...]:
    """The elements `start:stop`, in order: the end of one row, whole rows, and the start of another."""
    if start >= stop:
        return ()
    if not shape:
        return (Box((), ()),)
    rest, row = shape[1:], math.prod(shape[1:])
    first, last = -(-start // row), stop // row

    def within(index: int) -> tuple[Box, ...]:
        inner = flat_boxes(rest, max(start - index * row, 0), min(stop - index * row, row))
        return tuple(Box((index, *box.offset), (1, *box.shape)) for box in inner)

    if first > last:
        return within(last)
    rows = (Box((first, *(0 for _ in rest)), (last - first, *rest)),) if first < last else ()
    return within(first - 1) + rows + within(last)


def of_zero(name: str, parameter: Any, *, reshard: bool) -> Flat:
    """A ZeRO-3 parameter's partition. Its own data is an empty placeholder unless it is gathered."""
    partition = parameter.ds_tensor
    if partition.final_location == "nvme":
        raise LayoutError(
            f"ZeRO-3 keeps the partition of {name!r} on NVMe, where it cannot be read in place: "
            'set offload_param.device to "cpu"'
        )
    if partition.dtype is not parameter.dtype:
        raise LayoutError(
            f"ZeRO-3 has quantised the partition of {name!r}: turn off zero_quantized_nontrainable_weights, "
            'or publish the adapter alone with lora="adapter"'
        )
    if reshard:  # or the next forward pass would run on a gathered copy
        parameter.partition()
        parameter.ds_secondary_tensor = None
    start = torch.distributed.get_rank(parameter.ds_process_group) * partition.ds_numel
    count = max(min(partition.ds_numel, parameter.ds_numel - start), 0)
    if parameter.ds_status.name == "AVAILABLE":
        # Inside GatheredParameters, an edit such as a LoRA merge has not reached the partition yet.
        local = parameter.detach().reshape(-1)[start : start + count]
    else:
        local = partition.detach()[:count]
    return Flat(local, tuple(parameter.ds_shape), start, parameter.requires_grad)


def of_fsdp1(prefix: str, handle: Any) -> Iterator[tuple[torch.nn.Module, str, Flat]]:
    """Each parameter of one FSDP1 unit, with the module and the attribute that it belongs to."""
    flat, unit = handle.flat_param, prefix[:-1] or "the model"
    if handle._training_state.name == "SUMMON_FULL_PARAMS":
        raise LayoutError(f"{unit!r} is inside summon_full_params: make the call outside it, on every rank")
    if any(extension is not None for extension in flat._param_extensions):
        raise LayoutError(
            f"{unit!r} has FSDP1 over tensor parallelism: shard it with fully_shard, "
            "or pass a state dict of DTensors"
        )
    # After a forward pass the parameter itself may be gathered, and of a narrower dtype.
    memory = getattr(flat, "_local_shard", flat).detach()
    sharded = flat.data_ptr() == memory.data_ptr() and not handle._skipped_use_sharded_views
    found = {}
    for index, (attribute, module, _) in enumerate(flat._param_infos):
        shape, mine = tuple(flat._shapes[index]), flat._shard_param_infos[index]
        if not flat._contiguities[index] and sum(size > 1 for size in shape) > 1:
            raise LayoutError(
                f"FSDP1 has flattened {flat._fqns[index]!r} of {unit!r} in another order than by rows: "
                "make the parameter contiguous before it is wrapped"
            )
        local = memory.narrow(0, mine.offset_in_shard or 0, mine.numel_in_shard or 0)
        if flat._params and sharded and flat._params[index].numel() == local.numel():
            # After `p.data = new`, FSDP1 copies the new values into the flat buffer only at its next gather.
            local = flat._params[index].detach().view(-1)
        trained = (flat._params[index] if flat._params else flat).requires_grad
        found[module, attribute] = Flat(local, shape, mine.intra_param_start_idx or 0, trained, handle)
        yield module, attribute, found[module, attribute]
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, found[tied.prim_module, tied.prim_param_name]


def reshard_fsdp1(handle: Any) -> None:
    """Drop the gathered copy that a unit may keep after its forward pass."""
    if (
        hasattr(handle.flat_param, "_local_shard")
        and handle.uses_sharded_strategy
        and not handle.needs_unshard()
    ):
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False
