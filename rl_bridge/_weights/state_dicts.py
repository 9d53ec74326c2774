"""Recognises the state dict of a transformers model, so that it gets the same names as the model.

A state dict does not say where it came from, so it is compared with the models that live in this process.
"""

import functools
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from resilience import LayoutError

from . import conversions
from .conversions import Conversion, full_shape
from .names import Named, Source, of_module
from .owners import is_shared, live_models, memory

_MODELS = (
    ("transformers.modeling_utils", "PreTrainedModel"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel"),  # The model inside it has lost its parameters.
)


class _Match(NamedTuple):
    aliased: bool  # the tensors are the model's own memory, and do not just have its names and shapes
    prefix: str
    names: frozenset[str]  # in the mapping
    conversion: Conversion


@dataclass
class _Search:
    """For one set of names. Looking through the heap takes tens of milliseconds, so its result is kept."""

    models: "list[weakref.ref[Any]] | None" = None
    memory: Sequence[tuple[int, ...]] = ()  # where the mapping's tensors were
    last: tuple[_Match, ...] = ()


@functools.lru_cache(maxsize=16)
def _search(signature: tuple[object, ...]) -> _Search:
    return _Search()


def split(named: Named) -> Iterator[tuple[Source, Conversion]]:
    """The tensors of each model with their prefix taken off, and then all the others."""
    matches = _matches(named) if "transformers.modeling_utils" in sys.modules else ()
    for match in matches:
        own = [(name.removeprefix(match.prefix), value) for name, value in named if name in match.names]
        yield Source(None, match.prefix, own), match.conversion
        named = [pair for pair in named if pair[0] not in match.names]
    yield Source(None, "", named), Conversion()


def _matches(named: Named) -> tuple[_Match, ...]:
    tensors = {name: value for name, value in named if isinstance(value, torch.Tensor)}
    if not any(name.count(".") > 2 for name in tensors) or any(t.is_nested for t in tensors.values()):
        return ()
    search, places = _search(tuple(tensors)), [memory(tensor) for tensor in tensors.values()]
    alive = [model for reference in search.models or () if (model := reference()) is not None]
    all_alive = search.models is not None and len(alive) == len(search.models)
    if all_alive and places == search.memory:
        return search.last
    found = _found(alive, tensors)
    owned = any(match.aliased for _, match in found)
    if not all_alive or (not owned and _may_have_new_owner(search, tensors.values(), places)):
        found = _found(live_models(*_MODELS), tensors)
    search.models, search.memory = [weakref.ref(model) for model, _ in found], places
    if found:
        search.last = _best([match for _, match in found])
    else:  # The names must not change because the model has been freed.
        search.last = tuple(filter(_only_in_module, search.last))
    return search.last


def _may_have_new_owner(
    search: _Search, tensors: Iterable[torch.Tensor], places: list[tuple[int, ...]]
) -> bool:
    """A mapping that is a fresh copy at every step must not cost a search each time."""
    if search.models and any(match.aliased for match in search.last):
        return True
    pairs = zip(tensors, places, search.memory, strict=True)
    return any(now and now != before and is_shared(tensor) for tensor, now, before in pairs)


def _best(matches: list[_Match]) -> tuple[_Match, ...]:
    """The outermost models whose memory the mapping is. For a copy, one model, if all would save it alike."""
    matches.sort(key=lambda match: (-len(match.names), len(match.prefix)))
    chosen: list[_Match] = []
    for match in matches:
        if match.aliased and not any(match.names & other.names for other in chosen):
            chosen.append(match)
    if not chosen and _only_in_module(first := matches[0]):
        saved = [[match.conversion.names(name) for name in first.names] for match in matches]
        chosen = [first] if saved.count(saved[0]) == len(saved) else []
    return tuple(chosen)


def _found(models: list[Any], tensors: dict[str, torch.Tensor]) -> list[tuple[Any, _Match]]:
    return [(model, match) for model in models if (match := _match(model, tensors))]


def _only_in_module(match: _Match) -> bool:
    """Whether the mapping has a name that the checkpoint lacks, and so cannot be the checkpoint."""
    names = {name.removeprefix(match.prefix) for name in match.names}
    return bool(names - {new for name in names for new in match.conversion.names(name)})


def _match(model: Any, tensors: dict[str, torch.Tensor]) -> _Match | None:
    try:
        source = of_module(model)
        own = {} if source.peft else dict(source.tensors)
        by_memory = {place: name for name, tensor in tensors.items() if (place := memory(tensor))}
        pairs = ((name, by_memory.get(memory(tensor), "")) for name, tensor in own.items())
        prefix = next((outer.removesuffix(name) for name, outer in pairs if outer.endswith(name)), None)
        alike = all(name in own and full_shape(own[name]) == full_shape(t) for name, t in tensors.items())
        if prefix is None and not alike:
            return None
        conversion = conversions.of_source(source)
    except LayoutError:  # Some other model's fault is no reason to refuse these tensors.
        return None
    if prefix is not None:
        names = [name for name in own if prefix + name in tensors]
        changed = (name for name in names if name in conversion.renamed or name in conversion.views)
        if all(memory(own[name]) == memory(tensors[prefix + name]) for name in changed):
            return _Match(True, prefix, frozenset(prefix + name for name in names), conversion)
    return _Match(False, "", frozenset(tensors), conversion) if alike else None
