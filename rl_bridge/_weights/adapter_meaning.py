"""What a LoRA adapter's tensors leave unsaid: how its layers apply them, and to which base."""

import contextlib
import functools
import math
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from resilience import Box, LayoutError
from resilience._layout import Notes, Probe, Shard, ShardLayout
from transport._runtime import DTYPE_NAMES, DTYPES, bits

from . import peft
from .names import Named, Source, of_module
from .owners import memory, owners_of
from .rename import Renamer
from .resolving import Weights, sources
from .shards import shards_of

_ELEMENTS, _FEWEST, _MOST = 1 << 14, 4, 32  # of the base that are compared: in all, and of each tensor
_FACTOR = re.compile(r"\.lora_(embedding_)?[AB](\.[^.]+)?(\.weight)?$")  # with or without the adapter's name


def adapter_notes(given: Iterable[Source], rename: Renamer | None) -> Notes:
    settings, base = _described(given, rename)
    return Notes(adapter=tuple(settings.items()), base=_probes(base))


def has_peft_model(weights: Weights) -> bool:
    return any(source.peft for source in sources(weights))


def check_adapter(
    weights: Weights, rename: Renamer | None, wanted: ShardLayout, manifest: ShardLayout
) -> None:
    """Raise if the published adapter would compute something else in this PEFT model."""
    settings, base = _described(given := sources(weights), rename)
    if not settings:
        return
    unknown = (settings.keys() & manifest.entries.keys()) - dict(manifest.notes.adapter).keys()
    if unknown and any(source.peft for source in given):
        raise LayoutError(
            f"the adapter's {min(unknown)!r} is published without its scaling and its base, so it may mean "
            'something else here: publish the PEFT model with lora="adapter", or take the tensors unchecked '
            "by passing peft.get_peft_model_state_dict(model) as the weights here",
            min(unknown),
        )
    for name, theirs in manifest.notes.adapter:
        if settings.get(name, theirs) != theirs:
            raise LayoutError(
                f"the adapter's {name!r} is applied with {theirs} on the trainer, but with {settings[name]} "
                "here; give both the same LoraConfig (lora_alpha, use_rslora, alpha_pattern)",
                name,
            )
    for name in manifest.entries:
        if name not in wanted.entries and _FACTOR.sub(".weight", name).replace(".base_layer.", ".") in base:
            raise LayoutError(
                f"the trainer's adapter has {name!r}, and this one does not; "
                "give both the same LoraConfig (target_modules, modules_to_save, bias)",
                name,
            )
    own = {probe.name: probe for probe in _probes(base)}
    for probe in manifest.notes.base:
        if probe.name in own and not _alike(probe, own[probe.name]):
            raise LayoutError(
                f"the adapter was trained on another base: {probe.name!r} differs; load the trainer's base "
                'model here, or publish with lora="merged"',
                probe.name,
            )


def _described(given: Iterable[Source], rename: Renamer | None) -> tuple[dict[str, str], dict[str, Any]]:
    """Each layer's settings by the names of its factors, and the base's frozen parameters, all as published."""
    settings, base = dict[str, Any](), dict[str, Any]()
    for source in given:
        for own, frozen in _of_mapping(source.tensors) if source.root is None else _of_model(source):
            for found, into in (own, settings), (frozen, base):
                into.update((final, v) for name, v in found if (final := rename(name) if rename else name))
    return settings, base


def _of_model(source: Source) -> Iterator[tuple[Named, Named]]:
    if source.peft:
        known = {id(tensor): setting for tensor, setting in _settings(source)}
        own = [(name, known[id(t)]) for name, t in peft.adapter(source)[0] if id(t) in known]
        yield source.prefixed(own), source.prefixed(list(_frozen(source)))


def _of_mapping(named: Named) -> Iterator[tuple[Named, Named]]:
    """Factors that are a live model's own memory mean what that model makes of them."""
    factors = {memory(value): name for name, value in named if "lora_" in name and memory(value)}
    for model in owners_of(frozenset(factors)) if factors else ():
        source, travelling = of_module(model), {memory(value) for _, value in named}
        own = [(factors[memory(t)], setting) for t, setting in _settings(source) if memory(t) in factors]
        if own and peft.SAVED in own[0][0]:
            source.prefix = own[0][0].partition(peft.SAVED)[0]
        try:
            frozen = [(name, t) for name, t in _frozen(source) if memory(t) not in travelling]
        except LayoutError:  # it has several active adapters, or one is merged into its base
            frozen = []
        yield own, source.prefixed(frozen)


def _settings(source: Source) -> Iterator[tuple[Any, str]]:
    """Each factor of each adapter, and how its layer applies it."""
    layers = dict(peft.lora_layers(source))
    for name, tensor in source.tensors:
        if (factor := _FACTOR.search(name)) and (layer := layers.get(name[: factor.start() + 1])) is not None:
            adapter = factor[2][1:]
            variant = layer.lora_variant.get(adapter)
            yield (
                tensor,
                f"scaling {layer.scaling[adapter]:.9g}" + f" and {type(variant).__name__}" * bool(variant),
            )


def _frozen(source: Source) -> Iterator[tuple[str, Any]]:
    through, buffers = peft.passages(source), set(source.buffers)
    adapter = {id(tensor) for _, tensor in peft.adapter(source)[0]}
    for name, tensor in source.tensors:
        bare = peft.base_name(name, through)
        if bare and id(tensor) not in adapter and name not in buffers and not name.startswith("v_head."):
            yield peft.SAVED + bare, tensor


def _probes(base: dict[str, Any]) -> tuple[Probe, ...]:
    count = min(max(_ELEMENTS // max(len(base), 1), _FEWEST), _MOST)
    alike: dict[object, list[tuple[str, Shard, list[int], torch.Tensor]]] = defaultdict(list)
    for name, value in base.items():
        with contextlib.suppress(LayoutError):  # such as a 4-bit one, whose values are not in its memory
            for shard in shards_of([(name, value)]).get(name, ()):
                tensor = shard.tensor.detach()
                indices, local = _places(shard.global_shape, shard.box, count, tensor.device)
                if indices and not tensor.is_complex():
                    taken = torch.take(tensor if _is_real(tensor.dtype) else bits(tensor), local)
                    alike[tensor.device, taken.dtype].append((name, shard, indices, taken))
    probes: dict[str, Probe] = {}
    for group in alike.values():  # one copy to the host for each
        values = iter(torch.cat([taken for *_, taken in group]).double().nan_to_num().tolist())
        for name, shard, indices, _ in group:
            elements = (probes[name].elements if name in probes else ()) + tuple(
                zip(indices, values, strict=False)
            )
            probes[name] = Probe(name, DTYPE_NAMES[shard.tensor.dtype], shard.global_shape, elements)
    return tuple(probes.values())


@functools.lru_cache(maxsize=4096)
def _places(
    shape: tuple[int, ...], box: Box, count: int, device: torch.device
) -> tuple[list[int], torch.Tensor]:
    """The row-major indices of the chosen elements that lie in a box: in the full tensor, and in the box."""
    total, chance, places = math.prod(shape), random.Random(str(shape)), {}
    for index in range(total) if total <= count else (chance.randrange(total) for _ in range(count)):
        rest, local, step = index, 0, 1
        for size, start, length in zip(*map(reversed, (shape, box.offset, box.shape)), strict=True):
            rest, at = divmod(rest, size)
            if not start <= at < start + length:
                break
            local, step = local + (at - start) * step, step * length
        else:
            places[index] = local
    return list(places), torch.tensor(list(places.values()), dtype=torch.int64, device=device)


def _is_real(dtype: torch.dtype) -> bool:
    """Whether its elements are the weights themselves, and not codes."""
    return dtype.is_floating_point and dtype.itemsize > 1


def _alike(theirs: Probe, ours: Probe) -> bool:
    """Two dtypes may differ by the rounding of the narrower. Codes can be compared only with the same codes."""
    dtypes, error, floor = (DTYPES[theirs.dtype], DTYPES[ours.dtype]), 0.0, 0.0
    if theirs.dtype != ours.dtype:
        if not all(map(_is_real, dtypes)):
            return True
        error = max(torch.finfo(dtype).eps for dtype in dtypes)
        floor = max(torch.finfo(dtype).eps * torch.finfo(dtype).tiny for dtype in dtypes)
    here = dict(ours.elements)
    return theirs.shape == ours.shape and all(
        math.isclose(here.get(index, value), value, rel_tol=error, abs_tol=floor)
        for index, value in theirs.elements
    )
