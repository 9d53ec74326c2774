"""Whether a version can fill what a generator rank wants, and from which of its tensors."""

import difflib
import heapq
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from transport._runtime import DTYPES

from .._errors import LayoutError
from .boxes import Box, without
from .layout import Entry, ShardLayout
from .scales import check_scales, is_quantised_float

Missing = Mapping[str, Sequence[Box]]
_LAYER = re.compile(r"\.layers\.\d+\.")
_ORPHAN = (
    ". If either side is a transformers state_dict(), pass the module: "
    "a state dict gets the checkpoint's names only while its model is alive, and not after gc.freeze()"
)


@dataclass(frozen=True)
class Needs:
    """What a generator rank must read to hold a version."""

    # By a destination's name. A tied name has an entry if the trainer does not tie it: that is read to be compared.
    missing: Missing
    sources: Mapping[str, tuple[str, ...]]  # the published names that will do, where not just its own
    only_from: Mapping[str, tuple[str, ...]]  # by a published name, the trainer ranks that may supply it
    ties: Mapping[str, str] = field(default_factory=dict)  # those tied names, and their destinations


def check(wanted: ShardLayout, manifest: ShardLayout) -> Needs:
    """Raise a LayoutError for the first misfit."""
    published, fitting = manifest.entries, set[object]()
    for name, want in wanted.distinct.items():
        found = [published[alias] for alias in wanted.names_of(name) if alias in published]
        if not found:
            text = f"no trainer rank publishes {name!r}; the nearest names are {_nearest(name, published)}"
            raise LayoutError(text + _ORPHAN if _seems_renamed(name, wanted, manifest) else text, name)
        for offer in found:
            if dispute := manifest.notes.disputes.get(offer.alias_of or offer.name):
                off = {v.member: (v.shape != want.shape, v.dtype != want.dtype) for v in dispute.variants}
                odd = tuple(member for member in off if off[member] > min(off.values()))
                raise LayoutError(dispute.reason, name, odd or dispute.outvoted, "dispute")
            case = (want.dtype, want.shape, want.boxes, offer.dtype, offer.shape, offer.boxes)
            if (case, offer.narrowed_from) not in fitting:
                fitting.add((case, offer.narrowed_from))
                if fault := _misfit(want, offer):
                    raise LayoutError(fault, name, kind="shape" if want.shape != offer.shape else "layout")
    check_scales(wanted, manifest)
    return needs(wanted, manifest)


def needs(wanted: ShardLayout, manifest: ShardLayout) -> Needs:
    published, missing, sources = manifest.entries, {}, {}
    for name, want in wanted.distinct.items():
        if not want.boxes:
            continue
        missing[name] = want.boxes
        tensors: dict[str, str] = {}  # each published tensor behind the destination, to its name here
        for alias in wanted.names_of(name):
            if alias in published:
                tensors.setdefault(published[alias].alias_of or alias, alias if tensors else name)
        for original, key in tensors.items():
            missing[key] = want.boxes
            if (names := manifest.names_of(original)) != (key,):
                sources[key] = names
    only_from = manifest.notes.only_from
    return Needs(
        missing,
        sources,
        {alias: only_from[name] for name in only_from for alias in manifest.names_of(name)},
        {key: wanted.entries[key].alias_of or key for key in missing if key not in wanted.distinct},
    )


def check_comparable(needs: Needs, missing: Missing) -> None:
    """Raise if all is there but one side of a tie, whose holders have left: waiting would not bring it back."""
    sides = [(name, other, name in missing, other in missing) for name, other in needs.ties.items()]
    lopsided = [(name, other) for name, other, *lacking in sides if sum(lacking) == 1]
    if missing.keys() <= {side for tie in lopsided for side in tie}:
        raise tie_error(*lopsided[0], "nobody holds one of them any more, so they cannot be compared")


def tie_error(name: str, destination: str, fault: str) -> LayoutError:
    return LayoutError(
        f"the destination ties {name!r} to {destination!r}, but {fault}; untie them here, or publish only one",
        destination,
    )


def _nearest(name: str, known: Collection[str]) -> list[str]:
    """difflib is slow, so it sees only those that share the most parts."""
    parts = set(name.split("."))
    likely = heapq.nsmallest(1000, known, key=lambda other: (len(parts ^ set(other.split("."))), other))
    return difflib.get_close_matches(name, likely, cutoff=0.3) or sorted(known)[:3]


def _seems_renamed(name: str, wanted: ShardLayout, manifest: ShardLayout) -> bool:
    """Whether a model with layers has published, in the same one as `name`, what no destination takes."""
    untaken = (other for other in manifest.entries if other not in wanted.entries)
    layered = any(map(_LAYER.search, manifest.entries))
    return layered and _LAYER.findall(name)[:1] in (_LAYER.findall(other)[:1] for other in untaken)


def _misfit(want: Entry, offer: Entry) -> str | None:
    if offer.shape != want.shape:
        return (
            f"{offer.name!r} is published with shape {offer.shape}, but the destination has shape {want.shape}; "
            "if either is a part of the full tensor, pass it as a Shard"
        )
    if gaps := without(want.boxes, offer.boxes):
        return (
            f"the trainer ranks' shards of {offer.name!r} leave a gap: nobody holds {gaps[0]} of {want.shape}; "
            "check their offsets and the world size"
        )
    source, destination = DTYPES[offer.dtype], DTYPES[want.dtype]
    if source == destination:
        return None
    refused = f"{offer.name!r} is published with dtype {offer.dtype}, which is not cast to the destination's"
    exponent = source == torch.float8_e8m0fnu  # the type of scales, which mean the same in a wider one
    if is_quantised_float(destination) or (is_quantised_float(source) and not exponent):
        return (
            f"{refused} dtype {want.dtype}: quantised values mean nothing without their scales; give both sides "
            "the same dtype and the scales, as the publisher's fp8= and rl_bridge.fp8_destinations do"
        )
    if not _castable(source, destination) or (exponent and destination == torch.float16):
        return f"{refused} dtype {want.dtype}; give both the same kind of dtype"
    if offer.narrowed_from and not _holds_all(source, destination):
        return (
            f"{offer.name!r} is narrowed from {offer.narrowed_from} to {offer.dtype} by the publisher's dtype=, "
            f"but the destination is the wider {want.dtype}; exempt it with a dtype function"
        )
    return None


def _castable(source: torch.dtype, destination: torch.dtype) -> bool:
    if source.is_complex or destination.is_complex:
        return source.is_complex and destination.is_complex
    if source.is_floating_point or destination.is_floating_point:
        return source.is_floating_point and destination.is_floating_point
    try:
        return _holds_all(destination, source)
    except TypeError:  # bool and raw-bit dtypes have no range
        return False


def _holds_all(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` has at least the range and the precision of `narrow`."""
    if wide.is_floating_point:
        a, b = torch.finfo(wide), torch.finfo(narrow)
        return a.max >= b.max and a.eps <= b.eps
    return (
        torch.iinfo(wide).min <= torch.iinfo(narrow).min and torch.iinfo(wide).max >= torch.iinfo(narrow).max
    )
