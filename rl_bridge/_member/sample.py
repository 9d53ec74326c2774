"""A few elements of each of many tensors, cheap enough to read at every version."""

import functools
import math
import os
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from transport._runtime import CPU, Copies, empty, host_view

_ELEMENTS, _FEWEST = 1 << 15, 4  # in all, shared evenly between the tensors, and of each
_POINTS = 8  # the places at which a tensor is read, if its share allows
Elements = list[NDArray[np.void]]  # an array for each size of element
_Reader = Callable[[], NDArray[np.void]]


class Sample:
    """Equal for tensors of the same shapes and bits, whatever their strides and devices.

    Small tensors are read whole, and large ones in short runs along a diagonal.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._addresses: list[int] | None = None
        self._readers: list[_Reader] = []

    def read(self) -> Elements | None:
        """None if some tensor's memory has been freed. Runs on a worker."""
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if addresses != self._addresses:
            if not all(tensor.untyped_storage().nbytes() for tensor in self._tensors):
                return None
            self._addresses, self._readers = addresses, _readers(self._tensors)
        return [read() for read in self._readers]

    def digest(self) -> int | None:
        if (elements := self.read()) is None:
            return None
        return xxhash.xxh3_64_intdigest(b"".join(part.tobytes() for part in elements))


def changed(before: Elements, now: Elements) -> float:
    """The share of a sample's elements that differ between two readings."""
    differing = sum(int(np.count_nonzero(old != new)) for old, new in zip(before, now, strict=True))
    return differing and differing / sum(map(len, now))


def mapped(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether they are known to be readable. The kernel reports a host address that is not, and a GPU faults."""
    with open(os.memfd_create("probe"), "wb", buffering=0) as probe:
        try:
            return all(t.is_cpu and probe.write(host_view(t.data_ptr(), 1)) for t in tensors if t.numel())
        except OSError:
            return False


def _readers(tensors: Sequence[torch.Tensor]) -> list[_Reader]:
    share = max(_FEWEST, _ELEMENTS // max(len(tensors), 1))
    by_size = defaultdict(list)
    for tensor in tensors:
        by_size[tensor.itemsize].append(tensor)
    return [
        (_by_address if all(t.is_cpu and not t.data_ptr() % size for t in alike) else _by_copy)(alike, share)
        for size, alike in by_size.items()
    ]


def _by_address(tensors: list[torch.Tensor], share: int) -> _Reader:
    """One gather over the address space, since a call for each tensor would cost ten times as much."""
    size = tensors[0].itemsize

    @functools.cache
    def offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[np.int64]:
        counts, steps, start = _grid(shape, strides, share)
        return size * (start + np.array(steps, np.int64) @ np.indices(counts).reshape(len(counts), -1))

    places = np.concatenate([t.data_ptr() + offsets(t.shape, t.stride()) for t in tensors])
    low = int(places.min())
    indices = (places - low) // size
    span = {"data": (low, True), "shape": (int(indices.max()) + 1,), "typestr": f"|V{size}", "version": 3}
    memory = np.asarray(types.SimpleNamespace(__array_interface__=span))
    return lambda: memory.take(indices)


def _by_copy(tensors: list[torch.Tensor], share: int) -> _Reader:
    views = []
    for tensor in tensors:
        counts, steps, start = _grid(tensor.shape, tensor.stride(), share)
        views.append(tensor.detach().as_strided(counts, steps, tensor.storage_offset() + start))
    sizes = [view.nbytes for view in views]
    gathered = empty((sum(sizes),), torch.uint8, next((t.device for t in views if not t.is_cpu), CPU))
    host = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    parts = zip(gathered.split(sizes), views, strict=True)
    gather = Copies((part.view(view.dtype).view(view.shape), view) for part, view in parts)
    download = Copies([(host, gathered)])

    def read() -> NDArray[np.void]:
        gather.run()
        download.run()
        return np.frombuffer(bytes(host_view(host.data_ptr(), host.nbytes)), f"V{tensors[0].itemsize}")

    return read


def _grid(shape: Sequence[int], strides: Sequence[int], share: int) -> tuple[list[int], list[int], int]:
    """About `share` elements of a tensor, as the shape, strides and offset of a view."""
    if math.prod(shape) <= share:
        return [1, *shape], [0, *strides], 0
    *leading, (width, stride) = zip(shape, strides, strict=True)
    short = [dim for dim in leading if dim[0] < _POINTS]  # a diagonal would not move along these
    long = [dim for dim in leading if dim[0] >= _POINTS]
    # The hops are whole numbers, so only with few points do they reach nearly to the end of each dimension.
    limits = (size // 8 for size in (share // 2, *(size for size, _ in long), width) if size >= _POINTS)
    points = min(max(min(limits, default=0), _POINTS), share)
    run = max(1, share // points // math.prod(size for size, _ in short))
    run = width if width < _POINTS else min(run, width)
    step = start = 0
    for size, along in [*long, (width - run + 1, stride)]:
        hop, slack = divmod(size - 1, points - 1)
        step, start = step + hop * along, start + slack // 2 * along
    return [*(size for size, _ in short), points, run], [*(along for _, along in short), step, stride], start
