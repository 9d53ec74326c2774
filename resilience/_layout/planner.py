"""Who sends what: the intersection of the boxes that are missing with the boxes that are held.

Tensors that are wanted alike and held alike are planned as one batch, so the geometry is worked out a few
dozen times for a model of any depth.
"""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from .boxes import Box, disjoint, tiled, without
from .checks import Missing, Needs, needs
from .cover import Owners, cover
from .layout import Kind, ShardLayout
from .manifest import merge
from .offering import HeldBoxes, offers

PIECE_BYTES = 4 << 20  # the unit of load balancing, and of what is fetched again after a fault
_COMMON_BYTES = 1 << 20  # less than this is not worth sharing between the ranks of a host


class Piece(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A box that lies within the holder's box number `shard` of the tensor `name`, and in one tile of it."""

    name: str
    shard: int
    box: Box
    tile: int  # its index in `tiles(the holder's box, PIECE_BYTES // itemsize)`


class Use(msgspec.Struct, frozen=True, gc=False):
    """A piece and the destinations that it is for."""

    piece: Piece
    fills: tuple[str, ...]
    # Tied names whose destination is filled from another tensor, which must then be equal to this one.
    checks: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """Which pieces to read from each holder, and what none of them has."""

    reads: dict[str, list[Use]]  # by holder
    missing: Missing  # what these holders lack


class _Demand(msgspec.Struct, gc=False):
    """A published tensor and the destinations that need it."""

    source: str
    offer: HeldBoxes
    fills: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()


class Share(NamedTuple):
    """The same box of several tensors, all from one holder."""

    holder: str
    kind: Kind
    shard: int
    box: Box
    sources: Sequence[str]  # the tensors' names
    demands: Sequence[_Demand]

    @property
    def nbytes(self) -> int:
        return len(self.sources) * self.box.numel * self.kind.itemsize

    @property
    def pieces(self) -> int:
        return len(self.demands) * len(list(_cut(self.kind, self.shard, self.box)))


class _Cell(NamedTuple):
    """The same box of several tensors, and everyone who has it."""

    box: Box
    owners: Owners
    kinds: Mapping[str, Kind]
    names: list[str]
    demands: list[_Demand]
    common: bool  # large, and of tensors that are wanted whole


_Batches = dict[tuple[HeldBoxes, tuple[Box, ...]], list[_Demand]]  # by who has them and what is needed


def everything(wanted: ShardLayout) -> Missing:
    return {name: entry.boxes for name, entry in wanted.distinct.items() if entry.boxes}


def remaining(missing: Missing, arrived: Iterable[Use]) -> Missing:
    filled = defaultdict(list)
    for use in arrived:
        for name in use.fills + use.checks:
            filled[name].append(use.piece.box)
    less = functools.cache(without)
    return {
        name: list(rest)
        for name, boxes in missing.items()
        if (rest := less(tuple(boxes), frozenset(filled.get(name, ()))))
    }


def plan(
    wanted: ShardLayout,
    missing: Missing,
    holders: Mapping[str, ShardLayout],
    *,
    cast: bool,
    seed: str = "",
    needs: Needs | None = None,
) -> Plan:
    """Fetch each missing element once, spread evenly over the holders that have it.

    Only what the trainer published may be `cast`: a copy could have been rounded already. Receivers plan
    alone, and `seed` makes them break ties differently. The same arguments give the same plan anywhere. Without
    `needs`, which come from a manifest, these holders are taken to be all that there is.
    """
    batches = _batch(wanted, missing, holders, cast, seed, needs or _ties(wanted, holders))
    reads: dict[str, list[Use]] = defaultdict(list)
    for holder, kind, shard, part, _, demands in _share(batches):
        cuts = list(_cut(kind, shard, part))
        reads[holder] += [
            Use(Piece(d.source, shard, box, tile), d.fills, d.checks) for d in demands for tile, box in cuts
        ]
    lacking, less = {name: tuple(boxes) for name, boxes in missing.items()}, functools.cache(_unheld)
    for (offer, _), demands in batches.items():
        for name in (name for demand in demands for name in demand.fills + demand.checks):
            lacking[name] = less(lacking[name], offer)
    return Plan(dict(reads), {name: list(boxes) for name, boxes in lacking.items() if boxes})


def shares(wanted: ShardLayout, holders: Mapping[str, ShardLayout], *, seed: str) -> Iterator[Share]:
    """The plan for all of `wanted` from the trainer, without an object for each piece."""
    ties = _ties(wanted, holders)
    return _share(_batch(wanted, ties.missing, holders, True, seed, ties))


def _ties(wanted: ShardLayout, holders: Mapping[str, ShardLayout]) -> Needs:
    tied: dict[str, None] = {}
    for layout in (wanted, *holders.values()):
        for number, kind in enumerate(layout.entries.kinds):
            if kind.alias_of:
                names = itertools.compress(layout.entries, layout.entries.index == number)
                tied |= dict.fromkeys([kind.alias_of, *names])
    return needs(wanted, merge(holders, names=tied)) if tied else Needs(everything(wanted), {}, {})


def _batch(
    wanted: ShardLayout,
    missing: Missing,
    holders: Mapping[str, ShardLayout],
    cast: bool,
    seed: str,
    needs: Needs,
) -> _Batches:
    order = sorted(holders)
    random.Random(seed).shuffle(order)
    sources = {name: needs.sources.get(name) or (name,) for name in missing}
    listed = offers({holder: holders[holder] for holder in order}, itertools.chain(*sources.values()))

    @functools.cache
    def usable(
        offer: HeldBoxes, shape: tuple[int, ...], dtype: str, allowed: tuple[str, ...] | None
    ) -> HeldBoxes:
        fitting = {h: kind for h, kind in offer.kinds.items() if allowed is None or h in allowed}
        return HeldBoxes(
            {h: k for h, k in fitting.items() if k.boxes and k.shape == shape and dtype in ("", k.dtype)}
        )

    demands: dict[tuple[str, str], _Demand] = {}
    for name, boxes in missing.items():
        want = wanted.distinct.get(name) or wanted.entries[name]
        dtype, unfilled = "" if cast else want.dtype, tuple(boxes)
        for source in sources[name]:
            offer = usable(listed[source], want.shape, dtype, needs.only_from.get(source) if cast else None)
            if offer.kinds and unfilled:
                demand = demands.setdefault((source, dtype), _Demand(source, offer))
                if want.alias_of:
                    demand.checks += (name,)
                else:
                    demand.fills += (name,)
                if len(sources[name]) > 1:
                    unfilled = _unheld(unfilled, offer)

    batches: _Batches = defaultdict(list)
    for demand in demands.values():
        needed = tuple([box for name in demand.fills + demand.checks for box in missing[name]])
        batches[demand.offer, needed].append(demand)
    return batches


def _unheld(boxes: tuple[Box, ...], offer: HeldBoxes) -> tuple[Box, ...]:
    return tuple(without(boxes, {box for kind in offer.kinds.values() for box in kind.boxes}))


def _cut(kind: Kind, shard: int, part: Box) -> Iterator[tuple[int, Box]]:
    return tiled(kind.boxes[shard], PIECE_BYTES // kind.itemsize, part)


def _share(batches: _Batches) -> Iterator[Share]:
    """Cells with the least choice go first, so that the others can even out the load."""
    cells = []
    for (offer, needed), demands in batches.items():
        names = [demand.source for demand in demands]
        for box, owners in cover(disjoint(needed), offer.kinds):
            kind = offer.kinds[next(iter(owners))]
            common = needed[0].shape == kind.shape and len(names) * box.numel * kind.itemsize >= _COMMON_BYTES
            cells.append(_Cell(box, owners, offer.kinds, names, demands, common))
    load: dict[str, int] = defaultdict(int)
    for cell in sorted(cells, key=lambda cell: 1 if cell.common else len(cell.owners)):
        if cell.common and len(cell.owners) > 1:
            # Ranks with other layouts are likely to want a whole tensor too. Those on one host can share it
            # only if they ask the same holders, so neither the seed nor this rank's other reads may count.
            order = sorted(cell.owners.items())
            random.Random(f"{cell.names[0]} {cell.box}").shuffle(order)
            for share in _spread(cell._replace(owners=dict(order)), defaultdict(int)):
                load[share.holder] += share.nbytes
                yield share
        else:
            yield from _spread(cell, load)


def _spread(cell: _Cell, load: dict[str, int]) -> Iterator[Share]:
    box, owners, kinds, names, demands = cell[:5]
    first, shard = next(iter(owners.items()))
    if len(owners) == 1:
        share = Share(first, kinds[first], shard, box, names, demands)
        load[first] += share.nbytes
        yield share
        return
    for _, part in _cut(kinds[first], shard, box):
        start, size = 0, part.numel * kinds[first].itemsize
        for holder, count in _deal(owners, len(names), size, load):
            some, start = slice(start, start + count), start + count
            load[holder] += count * size
            yield Share(holder, kinds[holder], owners[holder], part, names[some], demands[some])


def _deal(owners: Owners, count: int, size: int, load: dict[str, int]) -> list[tuple[str, int]]:
    """How many of `count` parts each owner gets, if each part in turn goes to the least loaded."""
    if count == 1:
        return [(min(owners, key=load.__getitem__), count)]
    ranked = sorted(owners, key=load.__getitem__)[:count]
    total = count * size + sum(load[holder] for holder in ranked)
    while load[ranked[-1]] * len(ranked) > total:  # it is above the level that the others would reach
        total -= load[ranked.pop()]
    counts = {holder: (total // len(ranked) - load[holder]) // size for holder in ranked}
    ranked.sort(key=lambda holder: load[holder] + counts[holder] * size)
    for holder in ranked[: count - sum(counts.values())]:
        counts[holder] += 1
    return [(holder, dealt) for holder, dealt in counts.items() if dealt]
