"""From a transformers module's tensors to those that `save_pretrained` writes, as views.

transformers' own conversions are run once, on tensors without values, to see where each element goes.
"""

import logging
import re
import sys
import weakref
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeAlias

from torch import nn

from resilience import LayoutError
from resilience._layout import Shard

from .names import Named, Source, is_a, of_module
from .shards import shards_of
from .tracing import trace
from .views import Views

Shapes: TypeAlias = Mapping[str, Sequence[int]]
UNCONVERTED = ".unconverted"  # ends the name of a tensor whose form in a checkpoint is no view of it
_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Conversion:
    """What each tensor of a module is in its checkpoint. One that is not listed keeps its name."""

    renamed: dict[str, str] = field(default_factory=dict)
    views: dict[str, Views] = field(default_factory=dict)
    float32: set[str] = field(default_factory=set)  # what the model keeps so in half precision

    def __bool__(self) -> bool:
        return bool(self.renamed or self.views or self.float32)

    def names(self, name: str) -> Sequence[str]:
        return list(self.views[name].shapes) if name in self.views else [self.renamed.get(name, name)]

    def apply(self, named: Named, *, reshard: bool = False, all_names: Container[str] = ()) -> Named:
        """A tensor in `all_names` gives every name that it becomes, even those of which this rank has nothing."""
        if not (self.renamed or self.views):
            return named
        held = shards_of([pair for pair in named if pair[0] in self.views], reshard=reshard)
        found: Named = []
        joined: dict[str, list[Shard]] = {}
        for name, value in named:
            if name not in self.views:
                found.append((self.renamed.get(name, name), value))
                continue
            for new, shards in self.views[name].of(held[name], all_names=name in all_names).items():
                if joined.setdefault(new, shards) is shards:
                    found.append((new, shards))
                else:
                    joined[new] += shards
        return found

    def add(self, model: Any, shapes: Shapes, prefix: str = "") -> None:
        """The tensors of one model, which `shapes` has without the prefix."""
        from transformers.core_model_loading import revert_weight_conversion

        vars(model)["get_parameter"] = lambda name: SimpleNamespace(shape=tuple(shapes[name]))
        try:
            found = trace(lambda tensors: revert_weight_conversion(model, tensors), shapes)
        except Exception as error:  # Each of transformers' operations fails in its own way.
            raise LayoutError(
                f"transformers cannot say how this {model.config.model_type!r} model is saved ({error!r:.200}): "
                "pass a mapping from checkpoint name to rl_bridge.Shard"
            ) from error
        self.renamed |= {prefix + old: prefix + new for old, new in found.renamed.items() if old != new}
        self.renamed |= {prefix + old: prefix + new + UNCONVERTED for old, new in found.computed.items()}
        for name, slices in found.sliced.items():
            _check_experts(name, shapes[name], model.config)
            self.views[prefix + name] = Views(
                s._replace(name=prefix + s.name) if prefix else s for s in slices
            )
        if found.computed:
            _log.warning(
                "the saved form of %r and %d more tensors is no view of the module's, so they travel with %r "
                "after their names, and only to or from another such module",
                *(min(found.computed), len(found.computed) - 1, UNCONVERTED),
            )


def _check_experts(name: str, shape: Sequence[int], config: Any) -> None:
    text = config.get_text_config()
    count = next((n for key in _COUNTS if isinstance(n := getattr(text, key, None), int)), 0)
    if ".experts." in name and len(shape) == 3 and shape[0] < count:
        raise LayoutError(
            f"{name!r} has the shape {tuple(shape)}, which does not hold all {count} experts of the config: "
            "if it is this rank's share, make it a DTensor, or pass it as an rl_bridge.Shard "
            "through rl_bridge.models.unpack_experts"
        )


_NONE = Conversion()
# With the shapes that each was made for. A module without transformers' models in it costs one look-up.
_known: "weakref.WeakKeyDictionary[nn.Module, tuple[Shapes, Conversion]]" = weakref.WeakKeyDictionary()


def of_model(model: nn.Module) -> Conversion:
    return of_source(of_module(model))


def of_source(source: Source) -> Conversion:
    if not source.configured or "transformers.modeling_utils" not in sys.modules:
        return _NONE
    before, conversion = _known.get(source.root, ({}, None))
    if conversion is _NONE:
        return _NONE
    shapes = {name: full_shape(value) for name, value in source.tensors}
    if conversion is None or shapes != before:
        conversion = _read(source, shapes)
        _known[source.root] = shapes, conversion
    return conversion


def full_shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "ds_shape", value.shape))


def _read(source: Source, shapes: Shapes) -> Conversion:
    library = sys.modules["transformers.modeling_utils"]
    models = [pair for pair in source.configured if isinstance(pair[1], library.PreTrainedModel)]
    if not models:  # loose layers, as in a pipeline stage
        configs = (m.config for _, m in source.configured if not _is_remote(m))
        config = next((c for c in configs if isinstance(c, library.PreTrainedConfig)), None)
        return _NONE if config is None else of_experts(config, shapes)
    conversion, covered = Conversion(), list[str]()
    for prefix, model in models:
        if prefix.startswith(tuple(covered)):
            continue
        covered.append(prefix)
        own = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
        inner = [(at[len(prefix) : -1], _bare_model(m)) for at, m in models if at.startswith(prefix)]
        vars(inner[0][1]).update(named_modules=inner.__iter__, modules=model.modules)
        conversion.add(inner[0][1], own, prefix)
        kept = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
        pattern = re.compile("|".join(kept).replace("*", ".*"))
        conversion.float32 |= {prefix + name for name in own if kept and pattern.search(name)}
        conversion.float32 |= {name for name in source.buffers if name.startswith(prefix)}
    return conversion or _NONE


def _is_remote(module: nn.Module) -> bool:
    """transformers does not apply its tables to a hub repository's own code."""
    return type(module).__module__.startswith("transformers_modules")


def _bare_model(model: Any) -> Any:
    """A shallow copy, of the class that the model had before FSDP2: transformers' table goes by class."""
    fsdp = "torch.distributed.fsdp", "FSDPModule"
    cls = next(c for c in type(model).__mro__ if hasattr(c, "config_class") and not is_a(c, *fsdp))
    copy: Any = object.__new__(cls)
    vars(copy).update(vars(model))
    return copy


def of_experts(config: Any, shapes: Shapes) -> Conversion:
    """For tensors without their model, by the table of a type whose checkpoints name experts one by one."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import MergeModulelist, PrefixChange

    table = get_checkpoint_conversion_mapping(config.model_type) or ()
    merges = [e for e in table if any(isinstance(op, MergeModulelist) for op in getattr(e, "operations", ()))]
    if not merges:
        return _NONE
    renamings = [e for e in table if not (hasattr(e, "operations") or isinstance(e, PrefixChange))]
    conversion = Conversion()
    conversion.add(SimpleNamespace(config=config, _weight_conversions=renamings + merges), shapes)
    return conversion
