"""The boxes that a DTensor's local tensor covers, worked out without a collective.

torch's own helpers give one offset per tensor, which is wrong for a `_StridedShard` of uneven size.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from resilience import LayoutError
from resilience._layout import Shard, unchecked_shard

from .fsdp import made_by_fsdp
from .local import plain


class _Cut(NamedTuple):
    """One mesh dimension's share of one tensor dimension."""

    parts: int
    coordinate: int
    split_factor: int


class _Layout(NamedTuple):
    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    # The global offset and the local index of each box.
    boxes: tuple[tuple[tuple[int, ...], tuple[slice, ...]], ...]


# By the spec's id, since comparing specs takes longer than all the rest. An entry goes with its spec.
_layouts: dict[int, tuple[object, object, _Layout | None, object]] = {}


def shards(name: str, tensor: Any) -> list[Shard]:
    """No shard at all only for a scalar on a rank outside its mesh, because a scalar cannot be empty."""
    spec = tensor._spec
    entry = _layouts.get(id(spec))
    if entry is None or entry[0] is not spec.tensor_meta or entry[1] is not spec.placements:
        forget = weakref.ref(spec, functools.partial(_layouts.pop, id(spec)))
        entry = _layouts[id(spec)] = (spec.tensor_meta, spec.placements, _layout_of(name, spec), forget)
    if entry[2] is None:
        return []
    global_shape, local_shape, boxes = entry[2]
    local = plain(name, tensor._local_tensor)
    if local.shape != local_shape:
        if local.numel() or 0 not in local_shape:
            raise LayoutError(
                f"{name!r} has the local shape {tuple(local.shape)}, but the placements {spec.placements} "
                f"of {global_shape} give this rank {local_shape}: split it as torch.chunk does, "
                "or pass rl_bridge.Shard(tensor, global_shape, offset)"
            )
        local = local.detach().view(local_shape)  # torch is loose about the shape of an empty shard
    if len(boxes) == 1:
        return [unchecked_shard(local, global_shape, boxes[0][0])]
    local = local.detach()
    return [unchecked_shard(local[index], global_shape, offset) for offset, index in boxes]


def _layout_of(name: str, spec: Any) -> _Layout | None:
    shape = tuple(spec.shape)
    mesh_dims: list[list[int]] = [[] for _ in shape]
    for mesh_dim, placement in enumerate(spec.placements):
        if placement.is_shard() or hasattr(placement, "split_factor"):
            mesh_dims[placement.dim].append(mesh_dim)
        elif not placement.is_replicate():
            raise LayoutError(
                f"{name!r} has the placement {placement!r}, so its local values are not those of the "
                "full tensor: redistribute it to Shard or Replicate first"
            )
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        origin = (0,) * len(shape)
        return _Layout(shape, origin, ((origin, ()),)) if shape else None

    for entry in getattr(spec, "shard_order", None) or ():
        mesh_dims[entry.tensor_dim] = list(entry.mesh_dims)
    cuts = [
        tuple(
            _Cut(spec.mesh.size(d), coordinate[d], int(getattr(spec.placements[d], "split_factor", 1)))
            for d in dims
        )
        for dims in mesh_dims
    ]
    if getattr(spec, "use_strided_shard_as_shard_order", True):
        cuts = [_as_shard_order(along) or _interleaved(name, spec, along) for along in cuts]
    return _layout(shape, tuple(cuts))


def _as_shard_order(cuts: tuple[_Cut, ...]) -> tuple[_Cut, ...] | None:
    """Plain cuts in the order that the split factors stand for, if there is one.

    FSDP cuts what tensor parallelism has cut already. It records that as a split factor: the number of
    pieces that the mesh dimensions to its right had made by then.
    """
    order: list[_Cut] = []
    for cut in reversed(cuts):
        pieces = list(itertools.accumulate((earlier.parts for earlier in order), int.__mul__, initial=1))
        if cut.split_factor not in pieces:
            return None
        order.insert(pieces.index(cut.split_factor), cut._replace(split_factor=1))
    return tuple(order)


def _interleaved(name: str, spec: Any, cuts: tuple[_Cut, ...]) -> tuple[_Cut, ...]:
    """Cuts of which one really interleaves, as that of a packed gate and up projection does."""
    if all(cut.split_factor == 1 for cut in cuts[:-1]):
        return cuts
    first, *rest = cuts
    if first.split_factor == math.prod(cut.parts for cut in rest) and made_by_fsdp(spec):
        return (*_interleaved(name, spec, tuple(rest)), first._replace(split_factor=1))
    raise LayoutError(
        f"{name!r} has the placements {spec.placements}, which FSDP2 and distribute_tensor read differently: "
        "pass the module that FSDP2 has sharded, or redistribute the tensor to Shard or Replicate"
    )


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], cuts: tuple[tuple[_Cut, ...], ...]) -> _Layout:
    runs = [_runs(size, along) for size, along in zip(shape, cuts, strict=True)]
    placed = []
    for along in runs:
        edges = itertools.pairwise(itertools.accumulate(map(len, along), initial=0))
        placed.append([(run.start, slice(*edge)) for run, edge in zip(along, edges, strict=True)])
    boxes = tuple(
        (tuple(start for start, _ in box), tuple(index for _, index in box))
        for box in itertools.product(*placed)
    )
    return _Layout(shape, tuple(sum(map(len, along)) for along in runs), boxes)


def _runs(size: int, cuts: Sequence[_Cut]) -> list[range]:
    """The global indices that this rank keeps of one dimension, in local order. At least one run."""
    runs = [range(size)]
    for parts, coordinate, split_factor in cuts:
        held = range(sum(map(len, runs)))
        kept = [_chunk(_chunk(held, split_factor, piece), parts, coordinate) for piece in range(split_factor)]
        starts = list(itertools.accumulate(map(len, runs), initial=0))
        runs = [
            part
            for keep in kept
            for run, start in zip(runs, starts, strict=False)
            if (part := run[max(keep.start - start, 0) : max(keep.stop - start, 0)])
        ]
    return runs or [range(size, size)]


def _chunk(whole: range, parts: int, index: int) -> range:
    """As `torch.chunk`, with empty chunks at the end."""
    size = -(-len(whole) // parts)
    return whole[index * size : (index + 1) * size]
