"""Which scales belong to quantised values, and the rule that the values travel only with them."""

import re
from collections.abc import Iterator, Sequence

import torch

from transport._runtime import DTYPES

from .._errors import LayoutError
from .boxes import Box, without
from .layout import Entry, ShardLayout

FP8 = torch.float8_e4m3fn
SCALES = "_scale_inv"
BLOCK = 128
_SCALE = re.compile(r"scale|zero|absmax|(^|\.)SCB$")
_SHARED = {"scale", "scales", "scale_inv", "w_scale", "qzeros", "SCB"}  # stand beside `weight` or `qweight`


def is_scale(name: str) -> bool:
    return bool(_SCALE.search(name))


def is_quantised_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def scale_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], *(-(-size // BLOCK) for size in shape[-2:]))


def scale_box(box: Box) -> Box:
    """The blocks that a box touches."""
    starts = [start // BLOCK for start in box.offset[-2:]]
    spans = zip(starts, box.offset[-2:], box.shape[-2:], strict=True)
    sizes = [-(-(start + size) // BLOCK) - first if size else 0 for first, start, size in spans]
    return Box((*box.offset[:-2], *starts), (*box.shape[:-2], *sizes))


def check_scales(wanted: ShardLayout, manifest: ShardLayout) -> None:
    """Quantised values mean nothing without their scales, so a destination takes both or neither."""
    published = manifest.entries
    coded = {kind.dtype for kind in published.kinds if _holds_codes(DTYPES[kind.dtype])}
    for scales in filter(is_scale, published) if coded else ():
        for name in _scaled_by(scales):
            if name in wanted.entries and name in published and published[name].dtype in coded:
                _check(wanted.entries[name], wanted.entries.get(scales), published[scales])
                break


def _holds_codes(dtype: torch.dtype) -> bool:
    return is_quantised_float(dtype) or dtype in (torch.int8, torch.uint8, torch.int32)


def _scaled_by(scales: str) -> Iterator[str]:
    """The names that checkpoints give to the values of such scales."""
    module, dot, leaf = scales.rpartition(".")
    if leaf in _SHARED:
        yield from (module + dot + "weight", module + dot + "qweight")
    for cut in reversed([found.start() for found in re.finditer(r"[._]", scales)]):
        yield from (scales[:cut], scales[:cut] + "_blocks", scales[:cut] + "_packed")
        if cut <= len(module):
            return


def _check(values: Entry, scales: Entry | None, published: Entry) -> None:
    if scales is None:
        fault = f"there is no destination for {published.name!r}"
    elif scales.dtype != published.dtype and scales.itemsize <= published.itemsize:
        fault = f"the destination {published.name!r} has dtype {scales.dtype}, not {published.dtype}"
    elif (
        scales.name == values.name + SCALES
        and scales.shape == scale_shape(values.shape)
        and (gaps := without(map(scale_box, values.boxes), scales.boxes))
    ):
        fault = f"the destination {published.name!r} lacks the blocks {gaps[0]}"
    else:
        return
    raise LayoutError(
        f"{values.name!r} is published as {values.dtype} with scales, but {fault}; add a destination that fits "
        "(rl_bridge.fp8_destinations makes those for the publisher's fp8=), or publish it unquantised",
        values.name,
    )
