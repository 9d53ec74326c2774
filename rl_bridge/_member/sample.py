"""A checksum of a few elements of each of many tensors, cheap enough to take at every version."""

import functools
import math
import types
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from transport._runtime import Copies, empty, host_view

_ELEMENTS = 1 << 16  # in all, shared evenly between the tensors
_POINTS = 8  # the fewest places at which a tensor is read


class Sample:
    """Equal for tensors of the same shapes and bits, whatever their strides and devices.

    Small tensors are read whole, and large ones in short runs along a diagonal.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._addresses: list[int] | None = None
        self._readers: list[Callable[[], memoryview]] = []

    def digest(self) -> int | None:
        """None if some tensor's memory has been freed. Runs on a worker."""
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if addresses != self._addresses:
            if not all(tensor.untyped_storage().nbytes() for tensor in self._tensors):
                return None
            self._addresses, self._readers = addresses, _readers(self._tensors)
        state = xxhash.xxh3_64()
        for read in self._readers:
            state.update(read())
        return state.intdigest()


def _readers(tensors: Sequence[torch.Tensor]) -> list[Callable[[], memoryview]]:
    share = max(_POINTS, _ELEMENTS // max(len(tensors), 1))
    by_size = defaultdict(list)
    for tensor in tensors:
        by_size[tensor.itemsize].append(tensor)
    return [
        (_by_address if all(tensor.is_cpu for tensor in alike) else _by_copy)(alike, share)
        for alike in by_size.values()
    ]


def _by_address(tensors: list[torch.Tensor], share: int) -> Callable[[], memoryview]:
    """One gather over the address space, since a call for each tensor would cost ten times as much."""
    size = tensors[0].itemsize

    @functools.cache
    def offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[np.int64]:
        counts, steps, start = _grid(shape, strides, share)
        return size * (start + np.array(steps, np.int64) @ np.indices(counts).reshape(len(counts), -1))

    places = np.concatenate([t.data_ptr() + offsets(t.shape, t.stride()) for t in tensors])
    memory = np.asarray(
        types.SimpleNamespace(
            __array_interface__={
                "version": 3,
                "data": (low := int(places.min()), True),
                "shape": (int(places.max()) - low + 1,),
                "strides": (1,),
                "typestr": f"<u{size}" if size <= 8 else f"|V{size}",
            }
        )
    )
    places -= low
    return lambda: memory[places].view(np.uint8).data


def _by_copy(tensors: list[torch.Tensor], share: int) -> Callable[[], memoryview]:
    views = []
    for tensor in tensors:
        counts, steps, start = _grid(tensor.shape, tensor.stride(), share)
        views.append(tensor.detach().as_strided(counts, steps, tensor.storage_offset() + start))
    sizes = [view.nbytes for view in views]
    gathered = empty((sum(sizes),), torch.uint8, next(t.device for t in views if not t.is_cpu))
    host = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    parts = zip(gathered.split(sizes), views, strict=True)
    gather = Copies((part.view(view.dtype).view(view.shape), view) for part, view in parts)
    download = Copies([(host, gathered)])

    def read() -> memoryview:
        gather.run()
        download.run()
        return host_view(host.data_ptr(), host.nbytes)

    return read


def _grid(shape: Sequence[int], strides: Sequence[int], share: int) -> tuple[list[int], list[int], int]:
    """About `share` elements of a tensor, as the shape, strides and offset of a view."""
    if math.prod(shape) <= share:
        return [1, *shape], [0, *strides], 0
    *leading, (width, stride) = zip(shape, strides, strict=True)
    short = [dim for dim in leading if dim[0] < _POINTS]  # a diagonal would not move along these
    long = [dim for dim in leading if dim[0] >= _POINTS]
    points = min([max(_POINTS, share // 8), *(size for size, _ in long)])
    run = min(width, max(1, share // points // math.prod(size for size, _ in short)))
    step = start = 0
    for size, along in [*long, (width - run + 1, stride)]:
        hop, slack = divmod(size - 1, points - 1)
        step, start = step + hop * along, start + slack // 2 * along
    return [*(size for size, _ in short), points, run], [*(along for _, along in short), step, stride], start
