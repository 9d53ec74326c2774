"""What a LoRA adapter's tensors leave unsaid: how its layers apply them, and to which base."""

import contextlib
import functools
import math
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from resilience import Box, LayoutError
from resilience._layout import Notes, Probe, Shard, ShardLayout
from transport._runtime import DTYPE_NAMES, DTYPES, bits

from . import peft
from .names import Walk
from .rename import Renamer
from .resolving import Weights, parts, shards_of

_ELEMENTS, _FEWEST, _MOST = 1 << 14, 4, 32  # of the base that are compared: in all, and of each tensor
_FACTOR = re.compile(r"\.lora_(embedding_)?[AB](\.weight)?$")


def adapter_notes(weights: Weights, rename: Renamer | None) -> Notes:
    settings, base = _described(weights, rename)
    return Notes(adapter=tuple(settings.items()), base=_probes(base))


def check_adapter(
    weights: Weights, rename: Renamer | None, wanted: ShardLayout, manifest: ShardLayout
) -> None:
    """Raise if the published adapter would compute something else in this PEFT model."""
    settings, base = _described(weights, rename)
    if not settings:
        return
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


def _described(weights: Weights, rename: Renamer | None) -> tuple[dict[str, str], dict[str, Any]]:
    """Each layer's settings by the names of its factors, and the base's frozen parameters, all as published."""
    settings, base = dict[str, Any](), dict[str, Any]()
    for walk in parts(weights):
        if isinstance(walk, Walk) and walk.peft:
            for found, into in (_settings(walk), settings), (_frozen(walk), base):
                for name, value in found:
                    if final := rename(walk.prefix + name) if rename else walk.prefix + name:
                        into[final] = value
    return settings, base


def _settings(walk: Walk) -> Iterator[tuple[str, str]]:
    layers = dict(peft.lora_layers(walk))
    for name, _ in peft.adapter(walk)[0]:
        if factor := _FACTOR.search(name):
            prefix = name[: factor.start() + 1]
            layer = layers[prefix if prefix in layers else prefix.removeprefix(peft.SAVED)]
            active = layer.active_adapters[0]
            variant = layer.lora_variant.get(active)
            yield (
                name,
                f"scaling {layer.scaling[active]:.9g}" + (f" and {type(variant).__name__}" * bool(variant)),
            )


def _frozen(walk: Walk) -> Iterator[tuple[str, Any]]:
    through, adapter, buffers = (
        peft.passages(walk),
        {id(t) for _, t in peft.adapter(walk)[0]},
        set(walk.buffers),
    )
    for name, tensor in walk.tensors:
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
