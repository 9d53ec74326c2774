"""A version's manifest: one layout for all that the trainer ranks have published.

Generators are checked against it, so the outcome is the same whichever holders are alive or near.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from .boxes import Box, overlap, whole, without
from .cover import cover
from .layout import Kind, Names, ShardLayout
from .notes import Dispute, Notes, Variant
from .offering import HeldBoxes, offers

Label = Callable[[str], str]  # from a member's id to what users call it
Regions = list[tuple[Box, list[str]]]  # the same box of several tensors


class Replicated(NamedTuple):
    """All the regions that exactly these ranks hold."""

    owners: tuple[str, ...]
    regions: Regions


def merge(
    ranks: Mapping[str, ShardLayout], label: Label = str, names: Iterable[str] | None = None
) -> ShardLayout:
    """The manifest of these layouts, or of some `names` in them. Two names are tied only if all ranks tie them."""
    every = itertools.chain.from_iterable(n.positions for n in {r.entries.names: 0 for r in ranks.values()})
    listed = {name: o for name, o in offers(ranks, every if names is None else names).items() if o.kinds}
    numbers = {offer: number for number, offer in enumerate(dict.fromkeys(listed.values()))}
    index = np.fromiter(map(numbers.__getitem__, listed.values()), np.int64, len(listed))
    odd = {o for o in numbers if len({(kind.dtype, kind.shape) for kind in o.kinds.values()}) > 1}
    kinds = [_merged(offer, listed, odd) for offer in numbers]
    notes = Notes(
        adapter=tuple(dict.fromkeys(layer for rank in ranks.values() for layer in rank.notes.adapter)),
        base=tuple(dict.fromkeys(probe for rank in ranks.values() for probe in rank.notes.base)),
        disputes={name: _misfit(name, offer, label) for name, offer in listed.items() if offer in odd},
    )
    return ShardLayout.of(Names(listed), index, kinds).noted(notes)


def _merged(offer: HeldBoxes, listed: Mapping[str, HeldBoxes], odd: set[HeldBoxes]) -> Kind:
    first, holding = next(iter(offer.kinds.values())), _holding(offer)
    if offer in odd:
        return Kind(first.dtype, first.shape, ())
    boxes = dict.fromkeys(box for kind in holding.values() for box in kind.boxes)
    complete = boxes and not without([whole(first.shape)], boxes)
    original, *others = {kind.alias_of for kind in holding.values()} or {None}
    target = listed.get(original) if original and not others else None
    tied = target is not None and target not in odd and _holding(target).keys() == holding.keys()
    return Kind(
        first.dtype,
        first.shape,
        (whole(first.shape),) if complete else tuple(boxes),
        next((kind.narrowed_from for kind in offer.kinds.values() if kind.narrowed_from), None),
        original if tied else None,
    )


def _holding(offer: HeldBoxes) -> dict[str, Kind]:
    return {member: kind for member, kind in offer.kinds.items() if kind.boxes}


def _misfit(name: str, offer: HeldBoxes, label: Label) -> Dispute:
    first, *rest = variants = [Variant(member, k.dtype, k.shape) for member, k in offer.kinds.items()]
    other = next(v for v in rest if (v.dtype, v.shape) != (first.dtype, first.shape))
    said = (f"{label(v.member)} has dtype {v.dtype} and shape {v.shape}" for v in (first, other))
    return Dispute(f"the trainer ranks disagree on {name!r}: {', but '.join(said)}", tuple(variants))


def replicated(manifest: ShardLayout, ranks: Mapping[str, ShardLayout]) -> list[Replicated]:
    """What more than one rank holds, and must therefore be compared."""
    settled = manifest.notes.disputes.keys() | manifest.notes.only_from.keys()
    alike: dict[HeldBoxes, list[str]] = defaultdict(list)
    for name, offer in offers(ranks, (name for name in manifest.distinct if name not in settled)).items():
        alike[offer].append(name)
    order = {member: rank for rank, member in enumerate(ranks)}
    found: dict[tuple[str, ...], Regions] = defaultdict(list)
    for offer, names in alike.items():
        for box, owners in cover([whole(manifest.entries[names[0]].shape)], offer.kinds):
            if len(owners) > 1:
                found[tuple(sorted(owners, key=order.__getitem__))].append((box, names))
    return [Replicated(owners, regions) for owners, regions in found.items()]


def compared(
    manifest: ShardLayout,
    ranks: Mapping[str, ShardLayout],
    checksums: Iterable[tuple[Replicated, Mapping[str, Sequence[int]]]],
    label: Label,
) -> ShardLayout:
    """The manifest with what follows from each owner's checksums, which are in the order of the regions."""
    disputes, only_from = dict(manifest.notes.disputes), dict(manifest.notes.only_from)
    buffers = functools.cache(lambda member: frozenset(ranks[member].notes.buffers))
    for group, sums in checksums:
        cells = ((name, box) for box, names in group.regions for name in names)
        for (name, box), *values in zip(cells, *sums.values(), strict=False):
            if len(set(values)) < 2 or name in only_from:
                continue
            if all(name in buffers(member) for member in sums) and (firsts := _firsts(name, ranks)):
                only_from[name] = firsts
            else:
                disputes.setdefault(name, _unequal(name, box, dict(zip(sums, values, strict=True)), label))
    return manifest.noted(replace(manifest.notes, disputes=disputes, only_from=only_from))


def _firsts(name: str, ranks: Mapping[str, ShardLayout]) -> tuple[str, ...]:
    """The lowest rank that holds each part of a tensor, or nothing if their parts overlap."""
    firsts: dict[tuple[Box, ...], str] = {}
    for member, layout in ranks.items():
        if name in layout.entries:
            firsts.setdefault(layout.entries[name].boxes, member)
    return () if overlap([box for boxes in firsts for box in boxes]) else tuple(firsts.values())


def _unequal(name: str, box: Box, sums: Mapping[str, int], label: Label) -> Dispute:
    usual, count = Counter(sums.values()).most_common(1)[0]
    reference = next(member for member, value in sums.items() if value == usual)
    others = [member for member, value in sums.items() if value != usual]
    reason = (
        f"the trainer ranks hold different values of {name!r}: {box} on {label(reference)} is not the same as "
        f"on {', '.join(map(label, others[:8]))}; if each rank has its own part of the tensor, pass it as a "
        "Shard or a DTensor, and if it is local to a rank, leave it out with rename="
    )
    return Dispute(reason, outvoted=tuple(others) if 2 * count > len(sums) else ())
