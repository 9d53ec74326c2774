"""Block-wise FP8: which scales belong to a box, and the rule that values travel only with them."""

from collections.abc import Mapping, Sequence

import torch

from transport._runtime import DTYPE_NAMES

from .._errors import LayoutError
from .boxes import Box, without
from .layout import Entry, Layout

FP8 = torch.float8_e4m3fn
SCALES = "_scale_inv"
BLOCK = 128
_FP8 = DTYPE_NAMES[FP8]


def scale_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], *(-(-size // BLOCK) for size in shape[-2:]))


def scale_box(box: Box) -> Box:
    """The blocks that a box touches."""
    starts = [start // BLOCK for start in box.offset[-2:]]
    spans = zip(starts, box.offset[-2:], box.shape[-2:], strict=True)
    sizes = [-(-(start + size) // BLOCK) - first if size else 0 for first, start, size in spans]
    return Box((*box.offset[:-2], *starts), (*box.shape[:-2], *sizes))


def check_scales(wanted: Layout, held: Mapping[str, Layout]) -> None:
    """FP8 values mean nothing without their scales, so a destination takes both or neither."""
    unseen = set(wanted.entries)
    for layout in held.values():
        entries = layout.entries
        if any(kind.dtype == _FP8 for kind in entries.kinds):
            common = unseen & entries.names.positions.keys()
            unseen -= common
            for name in sorted(common):
                if name + SCALES in entries and entries[name].dtype == _FP8:
                    _check(wanted.entries[name], wanted.entries.get(name + SCALES), entries[name + SCALES])


def _check(values: Entry, scales: Entry | None, published: Entry) -> None:
    if values.dtype != _FP8:
        fault = f"the destination has dtype {values.dtype}"
    elif scales is None:
        fault = f"there is no destination for {published.name!r}"
    elif scales.dtype != published.dtype and scales.itemsize <= published.itemsize:
        fault = f"the destination {published.name!r} has dtype {scales.dtype}, not {published.dtype}"
    elif scales.shape == scale_shape(values.shape) and (
        gaps := without(map(scale_box, values.boxes), scales.boxes)
    ):
        fault = f"the destination {published.name!r} lacks the blocks {gaps[0]}"
    else:
        return
    raise LayoutError(
        f"{values.name!r} is published as {_FP8} with scales, but {fault}; make the destinations with "
        "rl_bridge.fp8_destinations, or exempt the tensor with a function for the publisher's fp8="
    )
