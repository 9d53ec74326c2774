"""From weights in any of their forms to shards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from resilience import LayoutError
from resilience._layout import Shard

from . import conversions, peft, state_dicts
from .conversions import Conversion
from .names import Named, Source, of_module, of_pairs
from .rename import Renamer, renamed
from .shards import shards_of

_Value: TypeAlias = torch.Tensor | Shard | Sequence[Shard] | nn.Module
Weights: TypeAlias = nn.Module | Sequence[nn.Module] | Mapping[str, _Value] | Iterable[tuple[str, _Value]]


def resolve(
    weights: Weights, *, reshard: bool = False, rename: Renamer | None = None
) -> dict[str, list[Shard]]:
    """This rank's shards by checkpoint name. Their tensors alias the live memory. Runs no collective.

    A caller that is about to write passes `reshard=True`. A sharded module then lets go of its gathered
    copies, on which its next forward pass would otherwise run. A PEFT model stands for its adapter.
    """
    named: Named = []
    for source in sources(weights):
        if source.peft:
            named += source.prefixed(peft.adapter(source)[0])
            continue
        for part, conversion in with_conversions(source):
            named += part.prefixed(conversion.apply(part.tensors, reshard=reshard))
    return not_empty(shards_of(renamed(named, rename), reshard=reshard), weights)


def repeatable(weights: Weights) -> Weights:
    """`weights` in a form that can be read more than once."""
    return list(weights) if isinstance(weights, Iterator) else weights


def sources(weights: Weights) -> list[Source]:
    """One for each module, and one for all that is not in a module."""
    if isinstance(weights, nn.Module):
        return [of_module(weights)]
    if isinstance(weights, torch.Tensor | str) or not isinstance(weights, Iterable):
        raise TypeError(
            "weights must be an nn.Module, a list of them, a mapping from name to tensor or an iterable of "
            f"(name, tensor), not {type(weights).__name__}"
        )
    items: list[Any] = list(weights.items() if isinstance(weights, Mapping) else weights)
    if items and all(isinstance(item, nn.Module) for item in items):
        return [of_module(stage) for stage in items]
    modules, loose = [], Source(None)
    for name, value in of_pairs(items):
        if isinstance(value, nn.Module):
            modules.append(of_module(value, name and name.removesuffix(".") + "."))
        else:
            loose.tensors.append((name, value))
    return [*modules, loose] if loose.tensors else modules


def with_conversions(source: Source) -> Iterable[tuple[Source, Conversion]]:
    """A mapping may hold the state dicts of several models, each with a conversion of its own."""
    if source.root is None:
        return state_dicts.split(source.tensors)
    return [(source, conversions.of_source(source))]


def not_empty(resolved: dict[str, list[Shard]], weights: Weights) -> dict[str, list[Shard]]:
    if not resolved:
        raise LayoutError(
            f"there are no tensors in this {type(weights).__name__}: "
            "pass a module that has parameters, or a mapping that is not empty"
        )
    return resolved
