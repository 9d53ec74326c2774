"""LoRA updates in the coordinates of the checkpoint tensors that they are merged into."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from resilience import Box, LayoutError
from resilience._layout import Shard, whole, without

from .conversions import Conversion, full_shape
from .flat import Flat
from .fsdp import gathered_parameters
from .names import Source
from .peft import LoraUpdate, unmergeable
from .rename import Renamer
from .shards import shards_of
from .views import Slice, Views


class Factor(NamedTuple):
    """This rank's shards of a LoRA matrix."""

    key: str  # the same on every rank
    shards: list[Shard]
    split: bool  # over several ranks, so another may need what this one has
    zeros: tuple[Box, ...] = ()  # for the other weights that the checkpoint fuses with this one


class Lora(NamedTuple):
    """One adapter's update to one weight."""

    b: Factor
    a: Factor
    scale: float
    transposed: bool
    rounded: bool  # to the weight's dtype before it is added
    expert: int | None = None  # the matrix that it updates, in a stack of them


class _Target(NamedTuple):
    name: str
    expert: int | None
    transposed: bool
    zeros: tuple[tuple[Box, ...], ...]  # of B and of A


def loras(
    updates: Sequence[LoraUpdate], base: Source, adapted: Source, conversion: Conversion, rename: Renamer
) -> dict[str, list[Lora]]:
    """By the final name of each weight. `base` has the weights, and `adapted` the factors."""
    weights, tensors, found = dict(base.tensors), dict(adapted.tensors), dict[str, list[Lora]]()
    if lost := next((name for u in updates for name in (u.b, u.a) if name not in tensors), None):
        raise LayoutError(f"the LoRA factor {lost!r} is not a parameter of the model, so it cannot be merged")
    shards = shards_of({name: tensors[name] for u in updates for name in (u.b, u.a)}.items())
    gathered = gathered_parameters()
    for update in updates:
        values = [tensors[update.b], tensors[update.a]]
        split = [_is_split(gathered[id(v)].sharded if id(v) in gathered else v) for v in values]
        factors = [shards[update.b], shards[update.a]]
        shape = _checked_shape(update, weights.get(update.weight), *(f[0].global_shape for f in factors))
        views = conversion.views.get(update.weight) or _itself(conversion.names(update.weight)[0], shape)
        rank = factors[1][0].global_shape[0] // (shape[0] if len(shape) == 3 else 1)
        targets, *cuts = _targets(views, shape, rank, update.transposed)
        parts = [cut.of(factor, all_names=True) for cut, factor in zip(cuts, factors, strict=True)]
        for number, (name, expert, transposed, zeros) in enumerate(targets):
            if weight := rename(base.prefix + name):
                earlier = found.setdefault(weight, [])
                keys = [f"{factor} of adapter {len(earlier)} on {weight}" for factor in "BA"]
                b, a = (Factor(keys[i], parts[i][str(number)], split[i], zeros[i]) for i in range(2))
                earlier.append(Lora(b, a, update.scale, transposed, update.rounded, expert))
    return found


def _is_split(factor: Any) -> bool:
    if isinstance(factor, Flat) or hasattr(factor, "ds_tensor"):
        return True
    placements = enumerate(getattr(factor, "placements", ()))
    return any(not p.is_replicate() and factor.device_mesh.size(dim) > 1 for dim, p in placements)


def _checked_shape(
    update: LoraUpdate, weight: Any, b: tuple[int, ...], a: tuple[int, ...]
) -> tuple[int, ...]:
    if weight is None:
        raise unmergeable(update.weight, "its base layer has no such parameter")
    matrix = (a[1], b[0]) if update.transposed else (b[0], a[1])
    shape = (update.experts, *matrix) if update.experts else matrix
    if full_shape(weight) != shape:
        raise unmergeable(
            update.weight, f"its base has the shape {full_shape(weight)}, but the update {shape}"
        )
    return shape


@functools.cache
def _itself(name: str, shape: tuple[int, ...]) -> Views:
    return Views.of_rows([name], shape[:1], shape[1:])


@functools.lru_cache(maxsize=4096)
def _targets(
    views: Views, shape: tuple[int, ...], rank: int, transposed: bool
) -> tuple[list[_Target], Views, Views]:
    """The matrices that one update changes, and the views of B and of A for each, named by its number.

    For a stack of experts, PEFT keeps their ranks end to end in A, and interleaved in B.
    """
    lead, experts = len(shape) - 2, shape[0] if len(shape) == 3 else 1
    groups: dict[tuple[str, int], list[Slice]] = {}
    for piece in views.slices:
        *outer, rows, columns = (None,) * (2 - len(piece.axes)) + piece.axes
        in_order = all(not axis or axis == (0, 1) for axis in outer) and len(outer) <= lead
        if len(piece.axes) < 2 or not in_order or any(axis and axis[0] < lead for axis in (rows, columns)):
            raise unmergeable(piece.name, "its checkpoint does not keep it as a matrix")
        for index in range(piece.box.shape[0] if outer else 1):
            groups.setdefault((piece.name, piece.start[0] + index if lead else 0), []).append(piece)

    targets: list[_Target] = []
    slices: tuple[list[Slice], list[Slice]] = [], []
    for (name, expert), pieces in groups.items():
        first, key = pieces[0], str(len(targets))
        flipped = any(axis and axis[0] != lead + d for p in pieces for d, axis in enumerate(p.axes[-2:]))
        outputs = int(transposed != flipped)  # the checkpoint's dimension that B's rows run along
        b, a = (_spans(pieces, dim - 2, lead + (dim ^ flipped)) for dim in (outputs, 1 - outputs))
        b_shape, a_shape = (first.shape[outputs - 2], rank), (rank, first.shape[-1 - outputs])
        made = (
            [
                Slice(key, b_shape, Box((at, 0), (n, rank)), (i, expert), ((0, s), (1, experts)))
                for at, n, i, s in b
            ],
            [
                Slice(key, a_shape, Box((0, at), (rank, n)), (expert * rank, i), ((0, 1), (1, s)))
                for at, n, i, s in a
            ],
        )
        zeros = tuple(tuple(without([whole(own[0].shape)], [s.box for s in own])) for own in made)
        place = first.box.offset[0] + expert - first.start[0] if len(first.shape) == 3 else None
        targets.append(_Target(name, place, bool(outputs), zeros))
        for found, own in zip(slices, made, strict=True):
            found += own
    return targets, Views(slices[0]), Views(slices[1])


def _spans(pieces: list[Slice], dim: int, source_dim: int) -> list[tuple[int, int, int, int]]:
    """Along one dimension: the offset and the size in the checkpoint, and the start and the step in the module."""
    return sorted(
        {
            (p.box.offset[dim], p.box.shape[dim], p.start[source_dim], (p.axes[dim] or (0, 1))[1])
            for p in pieces
        }
    )
