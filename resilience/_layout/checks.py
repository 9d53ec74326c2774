"""Whether what the trainer ranks publish can fill what a generator rank wants."""

import difflib
import heapq
from collections.abc import Mapping

import torch

from transport._runtime import DTYPES

from .._errors import LayoutError
from .boxes import without
from .layout import Entry, Kind, Layout
from .offering import offers


def check(wanted: Layout, published: Mapping[str, Layout], *, complete: bool) -> None:
    """Raise a LayoutError for the first misfit. Names and gaps count only if every rank is in `published`."""
    listed, fitting = offers(published, wanted.entries), set[object]()
    for name, want in wanted.distinct.items():
        found = {alias: listed[alias] for alias in wanted.names[name] if listed[alias].kinds}
        if (case := (want.dtype, want.shape, want.boxes, *found.values())) in fitting:
            continue
        fitting.add(case)
        for alias, offer in found.items():
            _check_cast(alias, want, _agreed(alias, offer.kinds, want))
        if not complete:
            continue
        if not found:
            known = set[str]().union(
                *(n.positions for n in {lay.entries.names for lay in published.values()})
            )
            raise LayoutError(
                f"no trainer rank publishes {name!r}; the nearest names are {_nearest(name, known)}"
            )
        held = {box for offer in found.values() for kind in offer.kinds.values() for box in kind.boxes}
        if gaps := without(want.boxes, held):
            raise LayoutError(
                f"the trainer ranks' shards of {name!r} leave a gap: nobody holds {gaps[0]} of {want.shape}; "
                "check their offsets and the world size"
            )


def _nearest(name: str, known: set[str]) -> list[str]:
    """difflib is slow, so it sees only those that share the most parts."""
    parts = set(name.split("."))
    likely = heapq.nsmallest(1000, known, key=lambda other: (len(parts ^ set(other.split("."))), other))
    return difflib.get_close_matches(name, likely, cutoff=0.3) or sorted(known)[:3]


def _agreed(name: str, found: Mapping[str, Kind], want: Entry) -> Kind:
    (first_rank, first), *others = found.items()
    for rank, entry in others:
        if (entry.shape, entry.dtype) != (first.shape, first.dtype):
            raise LayoutError(
                f"the trainer ranks disagree on {name!r}: {first_rank} has dtype {first.dtype} and "
                f"shape {first.shape}, but {rank} has dtype {entry.dtype} and shape {entry.shape}"
            )
    if first.shape != want.shape:
        raise LayoutError(
            f"{name!r} is published with shape {first.shape}, but the destination has shape {want.shape}; "
            "if either is a part of the full tensor, pass it as a Shard"
        )
    return next((entry for entry in found.values() if entry.narrowed_from), first)


def _check_cast(name: str, want: Entry, offer: Kind) -> None:
    source, destination = DTYPES[offer.dtype], DTYPES[want.dtype]
    if source == destination:
        return
    if not _castable(source, destination):
        raise LayoutError(
            f"{name!r} is published with dtype {offer.dtype}, which is not cast to the destination's "
            f"dtype {want.dtype}; give both the same kind of dtype"
        )
    if offer.narrowed_from and not holds_all(source, destination):
        raise LayoutError(
            f"{name!r} is narrowed from {offer.narrowed_from} to {offer.dtype} by the publisher's dtype=, "
            f"but the destination is the wider {want.dtype}; exempt it with a dtype function"
        )


def _castable(source: torch.dtype, destination: torch.dtype) -> bool:
    if source.is_complex or destination.is_complex:
        return source.is_complex and destination.is_complex
    if source.is_floating_point != destination.is_floating_point:
        return False
    try:
        lossless = holds_all(destination, source)
    except (TypeError, NotImplementedError):  # bool, packed and raw-bit dtypes have no range
        return False
    return source.is_floating_point or lossless


def holds_all(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` has at least the range and the precision of `narrow`."""
    if wide.is_floating_point:
        a, b = torch.finfo(wide), torch.finfo(narrow)
        return a.max >= b.max and a.eps <= b.eps
    return (
        torch.iinfo(wide).min <= torch.iinfo(narrow).min and torch.iinfo(wide).max >= torch.iinfo(narrow).max
    )
