"""Experts that a transformers module packs in 3-D, as views under the names that its checkpoint gives them.

transformers' own conversion tables say how it packs them on loading. This reads them backwards.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch import nn

from resilience import LayoutError
from resilience._layout import Shard, unchecked_shard

from . import names as _names

Named: TypeAlias = list[tuple[str, Any]]
ShardsOf: TypeAlias = Callable[[Named], dict[str, list[Shard]]]
_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


class Packing:
    """One model type's table."""

    def __init__(self, packed: Mapping[str, Sequence[str]], renamings: Sequence[Any]) -> None:
        self._packed, self._renamings = packed, renamings
        self.names = functools.cache(self._names)

    def _names(self, name: str) -> tuple[str, ...]:
        """What a module's tensor is in a checkpoint. Stacked rows have a name each, with * for the expert."""
        for end, sources in self._packed.items():
            if name.endswith(end):
                return tuple(self._renamed(name.removesuffix(end) + source) for source in sources)
        return (self._renamed(name),)

    def _renamed(self, name: str) -> str:
        name = name.replace("*", "987654321")  # Patterns may look for digits.
        for renaming in self._renamings:
            name = renaming.rename_source_key(name)[0]
        return name.replace("987654321", "*")


@functools.cache
def packing(model_type: str) -> Packing | None:
    """None unless a checkpoint of this type names its experts one by one."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    table = get_checkpoint_conversion_mapping(model_type) or ()
    packed = {}
    for entry in table:
        steps = [(type(step).__name__, getattr(step, "dim", 0)) for step in getattr(entry, "operations", ())]
        if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            packed[entry.target_patterns[0]] = [source.replace("\\", "") for source in entry.source_patterns]
    if not packed:
        return None
    # Subclasses are left out: they depend on which checkpoint was loaded.
    renamings = [entry.reverse_transform() for entry in table if type(entry).__name__ == "WeightRenaming"]
    return Packing(packed, renamings[::-1])


def unpack(named: Named, config: Any, shards_of: ShardsOf, prefix: str = "") -> Named:
    """`named`, with checkpoint names for those that start with `prefix`."""
    table = packing(config.model_type)
    if table is None:
        return named
    count = next((n for key in _COUNTS if isinstance(n := getattr(config, key, None), int)), 0)
    names = {
        name: [prefix + new for new in table.names(name.removeprefix(prefix))]
        for name, _ in named
        if name.startswith(prefix)
    }
    packed = shards_of([(name, value) for name, value in named if name in names and "*" in names[name][0]])
    found: Named = []
    for name, value in named:
        if name in packed:
            found += _each_expert(name, packed[name], names[name], count).items()
        else:
            found.append((names[name][0] if name in names else name, value))
    return found


def _each_expert(name: str, parts: list[Shard], names: list[str], count: int) -> dict[str, list[Shard]]:
    shape = parts[0].global_shape
    if len(shape) != 3 or shape[0] < count or shape[1] % len(names):
        raise LayoutError(
            f"{name!r} has the shape {shape}, which does not hold all {count} experts of the config: "
            "if it is this rank's share, make it a DTensor, or pass it as an rl_bridge.Shard "
            "through rl_bridge.models.unpack_experts"
        )
    rows = shape[1] // len(names)
    one = (rows, shape[2])
    found: dict[str, list[Shard]] = {}
    for shard in parts:
        first, row, column = shard.offset
        for index, pattern in enumerate(names):
            top = index * rows
            start, stop = max(row, top), min(row + shard.tensor.shape[1], top + rows)
            if start >= stop:
                continue
            before, _, after = pattern.rpartition("*")
            offset = (start - top, column)
            for expert, view in enumerate(shard.tensor.detach()[:, start - row : stop - row].unbind(), first):
                found.setdefault(f"{before}{expert}{after}", []).append(unchecked_shard(view, one, offset))
    return found


# The models with packed experts in each module, as configs by name prefix. A dense one costs one look-up.
_models: "weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]" = weakref.WeakKeyDictionary()


def of_module(root: nn.Module, named: Named, shards_of: ShardsOf) -> Named:
    if "transformers.modeling_utils" not in sys.modules:
        return named
    if root not in _models:
        _models[root] = {_prefix(named, model): model.config for model in _outermost(root)}
    for prefix, config in _models[root].items():
        named = unpack(named, config, shards_of, prefix)
    return named


def _outermost(module: nn.Module) -> Iterator[Any]:
    config, library = module.__dict__.get("config"), sys.modules["transformers.modeling_utils"]
    # transformers does not apply its tables to a hub repository's own code.
    remote = type(module).__module__.startswith("transformers_modules")
    if isinstance(config, library.PreTrainedConfig) and not remote and packing(config.model_type):
        yield module
    elif not remote:
        for child in module.children():
            yield from _outermost(child)


def _prefix(named: Named, model: nn.Module) -> str:
    """Loose layers, as in a pipeline stage, get none: the tables' patterns span a layer's children."""
    if isinstance(model, sys.modules["transformers.modeling_utils"].PreTrainedModel):
        outer = {id(tensor): name for name, tensor in reversed(named)}
        for name, tensor in _names.of_module(model).tensors:
            if outer.get(id(tensor), "").endswith(name):
                return outer[id(tensor)].removesuffix(name)
    return ""
