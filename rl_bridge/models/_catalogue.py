"""Every tensor of a checkpoint and how it may be placed, read from transformers' model on the meta device."""

import copy
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from resilience import LayoutError

from .._weights import Conversion, Slice, of_model
from ._config import check_config
from ._plans import Cut, Plan, Section, cut, expert_cut, pipeline_order, their_styles, users_styles

_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_KEPT = 16


class CatalogueItem(NamedTuple):
    """One tensor of a checkpoint."""

    shape: tuple[int, ...]
    cut: Cut | None  # How tensor parallelism splits it. None if it stays whole.
    layer: int | None  # The layer whose pipeline stage holds it. None for every stage.
    expert: int | None
    stacked: bool  # It has all of a layer's experts, along its first dimension.
    tied_to: str | None = None  # The first name of a tensor that has several.


class Catalogue(NamedTuple):
    """A checkpoint's tensors by name, and how many layers and experts there are to deal out."""

    items: dict[str, CatalogueItem]
    layers: int
    experts: int
    float32: frozenset[str]  # the names that stay so when the model is loaded in half precision


# An elastic group asks again at every change, when it is in a hurry.
_recent: dict[str, Catalogue] = {}
_lock = threading.Lock()


def catalogue(config: Any, plan: Plan | None = None) -> Catalogue:
    """What `layout` deals out: the tensors that `save_pretrained` writes for a config, and how each is split.

    They are the plain weights that a trainer has, even if the config is a quantised checkpoint's.
    """
    check_config(config)
    key = repr((type(config), vars(config), config.get_text_config().base_model_tp_plan, plan))
    with _lock:
        if key not in _recent:
            if len(_recent) == _KEPT:
                del _recent[next(iter(_recent))]
            _recent[key] = _read(meta_model(config, attn_implementation="eager"), plan)
        return _recent[key]


def meta_model(config: Any, **options: Any) -> Any:
    import transformers as library

    # Any other dtype would be set as the default for a moment, for every thread of the process.
    options |= {"dtype": torch.get_default_dtype(), "trust_remote_code": False}
    kinds = (library.AutoModelForImageTextToText, library.AutoModelForCausalLM, library.AutoModelForSeq2SeqLM)
    try:
        auto: Any = next((k for k in kinds if type(config) in k._model_mapping), library.AutoModel)
        vars(plain := copy.deepcopy(config)).pop("quantization_config", None)
        with torch.device("meta"):
            return auto.from_config(plain, **options)
    except Exception as error:  # Each model fails in its own way on a config that it cannot use.
        raise LayoutError(
            f"transformers builds no model from this {config.model_type!r} config "
            f"({error!r:.200}): register its class with AutoModelForCausalLM, or give this "
            "rank's weights as a mapping from checkpoint name to rl_bridge.Shard"
        ) from error


def _read(model: Any, plan: Plan | None) -> Catalogue:
    conversion, items = of_model(model), dict[str, CatalogueItem]()
    sources: dict[str, list[tuple[Slice, CatalogueItem]]] = {}
    stages = _stages(model)
    for name, item in _module_items(model, plan, stages, conversion):
        if name not in conversion.views:
            items[conversion.names(name)[0]] = item
            continue
        for piece in conversion.views[name].slices:
            items[piece.name] = item  # keeps its place in the order
            sources.setdefault(piece.name, []).append((piece, item))
    for name, parts in sources.items():
        first, item = parts[0]
        stacked = item.stacked and len(first.shape) == len(item.shape) and first.axes[0] == (0, 1)
        items[name] = CatalogueItem(first.shape, _saved_cut(parts), item.layer, _expert(name), stacked)
    counts = (
        item.shape[0] if item.stacked else item.expert + 1 if item.expert is not None else 0
        for item in items.values()
    )
    float32 = frozenset(saved for name in conversion.float32 for saved in conversion.names(name))
    return Catalogue(items, max(stages.values(), default=-1) + 1, max(counts, default=0), float32)


def _module_items(
    model: Any, plan: Plan | None, stages: dict[str, int], conversion: Conversion
) -> Iterator[tuple[str, CatalogueItem]]:
    """The module's own tensors. Their cuts name units only in the text model."""
    configs = {f"{path}.": m.config for path, m in model.named_modules() if hasattr(m, "_tp_plan") and path}
    text = model.config.get_text_config()
    vocabulary = {id(p) for module in _ends(model) if module is not None for p in module.parameters()}
    tensors, first = model.state_dict(keep_vars=True), dict[int, str]()
    given, theirs = users_styles(model, tensors, plan), their_styles(model, tensors)
    for name, tensor in tensors.items():
        shape, owner = tuple(tensor.shape), model.get_submodule(name.rpartition(".")[0])
        config = next((c for path, c in reversed(configs.items()) if name.startswith(path)), text)
        users = given.get(name)
        stacked = name.split(".")[-2:-1] == ["experts"] and len(shape) > 1
        if stacked and users not in (None, "replicate"):
            raise LayoutError(
                f'{name!r} holds packed experts, whose only style is "replicate", not {users!r}'
            )
        if stacked:
            understood = hasattr(owner, "is_transposed") or (name in conversion.views and len(shape) == 3)
            made = expert_cut(name, shape, owner) if understood and not users else None
        elif style := users or (("colwise", "vocab") if id(tensor) in vocabulary else theirs.get(name)):
            made = cut(name, shape, owner, config, style, strict=bool(users))
        else:
            made = None
        if made and type(config) not in (type(text), type(model.config)):
            made = Cut(made.dim, tuple(section._replace(axis="features") for section in made.sections))
        layer = next((number for path, number in stages.items() if name.startswith(path)), None)
        tied_to = first.get(id(tensor))
        if name not in conversion.views:
            first.setdefault(id(tensor), conversion.names(name)[0])
        yield name, CatalogueItem(shape, made, layer, _expert(name), stacked, tied_to)


def _expert(name: str) -> int | None:
    return int(found[1]) if (found := _EXPERT.search(name)) else None


def _saved_cut(parts: list[tuple[Slice, CatalogueItem]]) -> Cut | None:
    """The cuts of a module's tensors, for a saved tensor that is made of whole sections of them."""
    found: list[tuple[int, int, Section]] = []
    for piece, item in parts:
        if item.cut is None or (item.cut.dim, 1) not in piece.axes:
            return None
        dim, start = piece.axes.index((item.cut.dim, 1)), piece.start[item.cut.dim]
        inside = (span for span in item.cut.spans() if 0 <= span[0] - start < piece.box.shape[dim])
        found += [(dim, piece.box.offset[dim] + top - start, section) for top, section in inside]
    if not found:
        return None
    made = Cut(found[0][0], tuple(section for _, _, section in sorted(found)))
    size = sum(section.units * section.width for section in made.sections)
    fits = sorted(found) == [(made.dim, *span) for span in made.spans()]
    return made if fits and size == parts[0][0].shape[made.dim] else None


def _ends(model: Any) -> tuple[nn.Module | None, nn.Module | None]:
    """The embedding and the head, if the model has a vocabulary."""
    try:
        first, last = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return None, None
    return first if isinstance(first, nn.Embedding) else None, last if isinstance(last, nn.Linear) else None


def _stages(model: Any) -> dict[str, int]:
    """Each layer's number by its prefix. What runs before them goes with the first, and the rest with the last."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    lists = [m for root in (decoder, model) for m in root.modules() if isinstance(m, nn.ModuleList)]
    layers = next((m for m in lists if len(m) == getattr(config, "num_hidden_layers", None)), None)
    if not layers:
        return {}
    paths, last = {module: f"{path}." for path, module in model.named_modules()}, len(layers) - 1
    ends = dict(zip(_ends(model), (0, last), strict=True))
    children = dict(decoder.named_children())
    order = [children[name] for name in pipeline_order(config) if name in children]
    if layers in order:
        middle = order.index(layers)
        ends |= dict.fromkeys(order[:middle], 0) | dict.fromkeys(order[middle + 1 :], last)
    numbered = {f"{paths[layers]}{number}.": number for number in range(len(layers))}
    return numbered | {paths[module]: layer for module, layer in ends.items() if module is not None}
