"""Which box of a contiguous tensor a view of it covers, going by its offset and strides."""

import math

import torch

from resilience._layout import Box, whole


def locate(view: torch.Tensor, shape: tuple[int, ...]) -> tuple[Box, list[int | None] | None]:
    """A box around the view, and if the view is exactly that box, its dimension for each of the box's.

    That is None for a dimension of length 1.
    """
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    first = int(view.storage_offset())
    start = [first // stride % size for stride, size in zip(strides, shape, strict=True)]
    lengths, exact = [1] * len(shape), True
    order: list[int | None] = [None] * len(shape)
    for index, (length, step) in enumerate(zip(view.shape, view.stride(), strict=True)):
        if length == 1:
            continue
        if step == 0:  # broadcast
            exact = False
            continue
        dim = next(dim for dim, stride in enumerate(strides) if step % stride == 0)
        exact &= step == strides[dim] and order[dim] is None
        lengths[dim] += (length - 1) * step // strides[dim]
        order[dim] = index
    box = Box(tuple(start), tuple(lengths))
    if whole(shape).contains(box):
        return box, order if exact else None
    # It runs over the end of a row, as a flattened view does.
    return whole(shape).along(0, start[0], (first + span(view) - 1) // strides[0] + 1), None


def span(view: torch.Tensor) -> int:
    """Elements of its storage from its first to its last."""
    return 1 + sum((length - 1) * step for length, step in zip(view.shape, view.stride(), strict=True))
