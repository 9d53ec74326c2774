"""Every tensor of a checkpoint and how it may be placed, read from transformers' model on the meta device."""

import copy
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from resilience import LayoutError

from .._weights import packing
from ._config import check_config
from ._plans import Cut, Plan, Rules, Section, Style, pipeline_order

_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_KEPT = 16


class Entry(NamedTuple):
    shape: tuple[int, ...]
    cut: Cut | None
    layer: int | None  # The layer whose pipeline stage holds it. None for every stage.
    expert: int | None
    identity: int | None  # Equal for tied names.


class Catalogue(NamedTuple):
    entries: dict[str, Entry]
    layers: int
    experts: int


# An elastic group asks again at every change, when it is in a hurry.
_recent: dict[str, Catalogue] = {}
_lock = threading.Lock()


def catalogue(config: Any, plan: Plan | None) -> Catalogue:
    check_config(config)
    if getattr(config, "quantization_config", None):
        raise LayoutError(
            f"no layout is known for a quantised {config.model_type!r} checkpoint: give this rank's "
            "weights as a mapping from checkpoint name to rl_bridge.Shard"
        )
    key = repr((type(config), vars(config), config.base_model_tp_plan, plan))
    with _lock:
        if key not in _recent:
            if len(_recent) == _KEPT:
                del _recent[next(iter(_recent))]
            _recent[key] = _read(config, Rules(config, plan))
        return _recent[key]


def meta_model(config: Any, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    # Any other dtype would be set as the default for a moment, for every thread of the process.
    options |= {"dtype": torch.get_default_dtype(), "trust_remote_code": False}
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)
    except Exception as error:  # Each model fails in its own way on a config that it cannot use.
        raise LayoutError(
            f"transformers builds no causal language model from this {config.model_type!r} config "
            f"({error!r:.200}): register its class with AutoModelForCausalLM, or give this "
            "rank's weights as a mapping from checkpoint name to rl_bridge.Shard"
        ) from error


def _read(config: Any, rules: Rules) -> Catalogue:
    model = meta_model(config, attn_implementation="eager")
    table, stages = packing(config.model_type), _Stages(model)
    vocabulary = model.get_input_embeddings(), model.get_output_embeddings()
    entries: dict[str, Entry] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        shape, owner = tuple(tensor.shape), model.get_submodule(name.rpartition(".")[0])
        names, layer = table.names(name) if table else (name,), stages.layer(name)
        style = rules.style(name, users=owner in vocabulary or "*" in names[0])
        if "*" in names[0]:
            entries |= dict(_experts(name, names, shape, style, layer))
            continue
        if ".experts." in name and style != "replicate" and not _EXPERT.search(name):
            raise LayoutError(
                f"the checkpoint of {config.model_type!r} does not name the experts in {name!r} one by one: "
                'give it the style "replicate", or describe it as rl_bridge.Shard'
            )
        if owner in vocabulary and style is None:
            style = ("colwise", "vocab")
        expert = _EXPERT.search(name)
        cut = rules.cut(name, shape, owner, style)
        entries[names[0]] = Entry(shape, cut, layer, int(expert[1]) if expert else None, id(tensor))
    rules.check_all_used()
    experts = max((entry.expert for entry in entries.values() if entry.expert is not None), default=-1) + 1
    return Catalogue(entries, stages.count, experts)


def _experts(
    name: str, patterns: tuple[str, ...], shape: tuple[int, ...], style: Style | None, layer: int | None
) -> Iterator[tuple[str, Entry]]:
    """transformers' plans only deal out whole experts. Within one, the split is that of any MLP."""
    if style not in (None, "replicate"):
        raise LayoutError(f'{name!r} holds packed experts, whose only style is "replicate", not {style!r}')
    one, dim = (shape[1] // len(patterns), shape[2]), int(name.endswith("down_proj"))
    cut = None if style == "replicate" else Cut(dim, (Section("mlp", one[dim]),))
    for expert in range(shape[0]):
        for pattern in patterns:
            yield pattern.replace("*", str(expert)), Entry(one, cut, layer, expert, None)


class _Stages:
    """Puts what runs before the layers with the first of them, and what runs after with the last."""

    def __init__(self, model: Any) -> None:
        paths = {module: f"{path}." for path, module in model.named_modules()}
        lists = [m for m in model.modules() if isinstance(m, nn.ModuleList)]
        depth = getattr(model.config, "num_hidden_layers", None)
        layers = next((m for m in lists if len(m) == depth), None)
        self.count = 0 if layers is None else len(layers)
        self._layers: str | None = paths.get(layers)
        ends = {model.get_input_embeddings(): 0, model.get_output_embeddings(): self.count - 1}
        children = dict(model.base_model.named_children())
        order = [children[name] for name in pipeline_order(model.config) if name in children]
        if layers in order:
            middle = order.index(layers)
            ends |= dict.fromkeys(order[:middle], 0) | dict.fromkeys(order[middle + 1 :], self.count - 1)
        self._ends = {paths[module]: layer for module, layer in ends.items() if module is not None}

    def layer(self, name: str) -> int | None:
        if self._layers is None:
            return None
        if name.startswith(self._layers):
            return int(name.removeprefix(self._layers).partition(".")[0])
        return next((layer for path, layer in self._ends.items() if name.startswith(path)), None)
