"""A subscriber's destination tensors."""

import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from transport._runtime import repeats_elements

from .. import Box, LayoutError
from .._layout import nearby
from .placement import MemoryPlace
from .shard_buffer import Describer, ShardBuffer, Shards, footprint
from .wanted import Scratch


class Target:
    """`shard_buffer` is replaced whenever the tensors behind the weights are, so a cache can be keyed by it."""

    def __init__(self, weights: Any, shards: Shards, rank: int, world_size: int) -> None:
        """`weights` is whatever the caller gave, and `shards` is its tensors by name."""
        self.weights, self.rank, self.world_size = weights, rank, world_size
        self.keeps: object = None
        self.seen: list[object] | None = (
            None  # the signature of a glance at the weights that `shard_buffer` is of
        )
        self.place: MemoryPlace | None = None  # of its staging, once that has been chosen
        self.scratch = Scratch()  # for fingerprints
        self._search = tuple[Box, ...](), nearby(())  # that of the latest tensor's boxes
        self._describer = Describer()
        self._bind(self._describer.describe(shards), footprint(shards))
        self.layout = self.shard_buffer.layout
        self.device = next((t.device for t in self.shard_buffer.flat() if not t.is_cpu), torch.device("cpu"))

    def refresh(self, shards: Shards) -> None:
        """Follow weights that were moved or replaced, as by `module.to()`, instead of writing to dead memory."""
        if (memory := footprint(shards)) == self._memory and not self.moved():
            return
        shard_buffer = self._describer.describe(shards)
        if shard_buffer.layout.digest != self.layout.digest:
            before, now = self.layout.entries, shard_buffer.layout.entries
            name = next((n for n in before | now if before.get(n) != now.get(n)), "their order")
            raise LayoutError(
                f"the destination has changed in name, shape, dtype or tying since it was given ({name!r}); "
                "enter a new subscriber for the new weights"
            )
        self._bind(shard_buffer, memory)

    def moved(self) -> bool:
        """Whether some storage of `shard_buffer` has left its address, which another tensor may then have got."""
        return self._addresses != list(map(torch.Tensor.data_ptr, self.shard_buffer.flat()))

    def parts(self, name: str, box: Box) -> Iterator[tuple[torch.Tensor, Box]]:
        """The destination views that a box fills, and the part of the box that each takes."""
        boxes, tensors = self.layout.entries[name].boxes, self.shard_buffer.tensors[name]
        searched, near = self._search
        if searched is not boxes:
            self._search = _, near = boxes, nearby(boxes)
        for number in near(box):
            held, tensor = boxes[number], tensors[number]
            if common := held.intersect(box):
                yield tensor if common == held else tensor[common.slices(held)], common

    def _bind(self, shard_buffer: ShardBuffer, memory: list[object]) -> None:
        _check_apart(shard_buffer)
        # Detached, so that these keep their memory if a parameter's data is swapped.
        self.shard_buffer = ShardBuffer(
            shard_buffer.layout, {name: [t.detach() for t in ts] for name, ts in shard_buffer.tensors.items()}
        )
        self._memory, self._addresses = memory, list(map(torch.Tensor.data_ptr, self.shard_buffer.flat()))


def _check_apart(shard_buffer: ShardBuffer) -> None:
    """An element of memory that two destinations share would keep whichever value came last."""
    spans = []
    for name, tensors in shard_buffer.tensors.items():
        for tensor in tensors:
            if repeats_elements(tensor):
                raise LayoutError(
                    f"elements of the destination {name!r} share memory (is it expanded?)", name
                )
            reach = tensor.numel()
            if not tensor.is_contiguous():
                reach = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + reach * tensor.itemsize, name, tensor))
    reaching: list[tuple[int, str, torch.Tensor]] = []  # those that end after the present one's start
    for start, end, name, tensor in sorted(spans, key=lambda span: span[0]):
        reaching = [span for span in reaching if span[0] > start]
        for _, earlier, other in reaching:
            if other.device == tensor.device and np.shares_memory(_outline(other), _outline(tensor)):
                raise LayoutError(
                    f"the destinations {earlier!r} and {name!r} overlap in memory without being one tied tensor",
                    name,
                )
        reaching.append((end, name, tensor))


def _outline(tensor: torch.Tensor) -> Any:
    """An array with the tensor's addresses, which must never be read: they may be a device's."""
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
