"""Tensors that are made of strided parts of other tensors, as views of whatever shards a rank has of those."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from resilience import Box
from resilience._layout import Shard, unchecked_shard


class Slice(NamedTuple):
    """A box of the tensor `name`, and where its elements lie in the source tensor."""

    name: str
    shape: tuple[int, ...]  # of the full tensor `name`
    box: Box
    start: tuple[int, ...]  # the source's index of the box's first element
    # For each dimension of the box, the source's dimension and the step along it. None where its size is 1.
    axes: tuple[tuple[int, int] | None, ...]


class _View(NamedTuple):
    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    stride: tuple[int, ...]
    first: int


class Views:
    """All the slices of one source tensor."""

    def __init__(self, slices: Iterable[Slice]) -> None:
        self.slices = list(slices)
        self.shapes = {piece.name: piece.shape for piece in self.slices}
        self._known: dict[object, list[_View]] = {}

    @classmethod
    def of_rows(
        cls, names: Sequence[str], sizes: Sequence[int], rest: Sequence[int], groups: int = 1
    ) -> "Views":
        """For a source that has, group after group, so many rows of each name. `rest` is the shape of a row."""
        slices, top, zeros = [], 0, (0,) * len(rest)
        axes = tuple((dim, 1) for dim in range(1 + len(rest)))
        for group in range(groups):
            for name, size in zip(names, sizes, strict=True):
                box = Box((group * size, *zeros), (size, *rest))
                slices.append(Slice(name, (groups * size, *rest), box, (top, *zeros), axes))
                top += size
        return cls(slices)

    def of(self, shards: Sequence[Shard], *, all_names: bool = False) -> dict[str, list[Shard]]:
        """With `all_names`, a tensor of which these shards hold nothing gets an empty shard."""
        found: dict[str, list[Shard]] = {}
        for shard in shards:
            tensor = shard.tensor.detach()
            key, base = (shard.offset, tensor.shape, tensor.stride()), int(tensor.storage_offset())
            if key not in self._known:
                self._known[key] = list(self._within(shard.box, tensor.stride()))
            for name, shape, offset, size, stride, first in self._known[key]:
                view = tensor.as_strided(size, stride, base + first)
                found.setdefault(name, []).append(unchecked_shard(view, shape, offset))
        for name, shape in self.shapes.items() if all_names else ():
            if name not in found:
                origin = (0,) * len(shape)
                found[name] = [unchecked_shard(shards[0].tensor.new_empty(origin), shape, origin)]
        return found

    def _within(self, held: Box, strides: tuple[int, ...]) -> Iterator[_View]:
        for name, shape, box, start, axes in self.slices:
            index = [at - low for at, low in zip(start, held.offset, strict=True)]
            offset, size = list(box.offset), list(box.shape)
            for dim, axis in enumerate(axes):
                if axis:
                    along, step = axis
                    skipped = max(-(index[along] // step), 0)
                    size[dim] = min(size[dim], -((index[along] - held.shape[along]) // step)) - skipped
                    offset[dim] += skipped
                    index[along] += skipped * step
            if all(n > 0 for n in size) and all(0 <= at < n for at, n in zip(index, held.shape, strict=True)):
                stride = tuple(strides[axis[0]] * axis[1] if axis else 1 for axis in axes)
                first = sum(at * step for at, step in zip(index, strides, strict=True))
                yield _View(name, shape, tuple(offset), tuple(size), stride, first)
