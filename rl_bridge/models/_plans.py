"""Which dimension of a module's tensor is split, and in what units, by transformers' plan and the user's."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from resilience import Box, LayoutError, split

from ._config import attention

Style: TypeAlias = str | tuple[str, ...]
Plan: TypeAlias = Mapping[str, Style]

REMEDY = (
    'Describe it with plan={"layers.*.module": ("colwise", "heads"), ...} as docs/models.md shows, '
    "or give this rank's weights as a mapping from checkpoint name to rl_bridge.Shard."
)

# For the model types to which transformers gives no plans.
_TP_PLANS: dict[str, Plan] = {
    "gpt2": {
        "h.*.attn.c_attn": ("colwise", "heads", "heads", "heads"),
        "h.*.attn.c_proj": ("rowwise", "heads"),
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    }
}
_PP_PLANS = {"gpt2": ("wte", "wpe", "h", "ln_f")}

# transformers' styles in our words. Those that gather or scatter the activations may cut anywhere.
_THEIRS: dict[str, Style] = {
    "colwise": "colwise",
    "unit_colwise": "colwise",
    "rowwise": "rowwise",
    "unit_rowwise": "rowwise",
    "packed_colwise": ("colwise", "mlp", "mlp"),
    "colwise_gather_output": ("colwise", "features"),
    "rowwise_split_input": ("rowwise", "features"),
    "embedding_rowwise": ("colwise", "features"),
    "embedding_colwise": ("rowwise", "features"),
    "replicated_with_grad_allreduce": "replicate",
}
_AXES = ("heads", "kv_heads", "mlp", "vocab", "features")


class Section(NamedTuple):
    """So many units of an axis, each `width` elements wide. A unit is never cut."""

    axis: str
    units: int
    width: int = 1
    heads: int = 0  # For KV heads, the query heads that they follow.

    def held(self, rank: int, size: int) -> range:
        if not self.heads:
            return split(self.units, size)[rank]
        mine, group = split(self.heads, size)[rank], self.heads // self.units
        return range(mine[0] // group, mine[-1] // group + 1) if mine else range(0)


class Cut(NamedTuple):
    """The sections that lie end to end along a dimension. Each is split on its own."""

    dim: int
    sections: tuple[Section, ...]

    def spans(self) -> Iterator[tuple[int, Section]]:
        """Each section, with the index at which it starts."""
        top = 0
        for section in self.sections:
            yield top, section
            top += section.units * section.width

    def boxes(self, box: Box, rank: int, size: int) -> tuple[Box, ...]:
        """One rank's part of each section."""
        parts = ((top, section.held(rank, size), section.width) for top, section in self.spans())
        return tuple(box.along(self.dim, top + own.start * n, top + own.stop * n) for top, own, n in parts)


def pipeline_order(config: Any) -> list[str]:
    return list(_PP_PLANS.get(config.model_type) or config.base_model_pp_plan or ())


def users_styles(model: Any, names: Collection[str], plan: Plan | None) -> dict[str, Style]:
    """By tensor. A key is the end of a module's or a tensor's name, with * for a number, and the first wins."""
    if plan is not None and not (isinstance(plan, Mapping) and all(isinstance(k, str) for k in plan)):
        raise LayoutError(f"plan must be a mapping from module name to style, not {plan!r}")
    styles: dict[str, Style] = {}
    for key, style in (plan or {}).items():
        if not (matched := _matching(key, r"\d+", names)):
            raise LayoutError(
                f"the plan's key {key!r} matches no module or tensor of {model.config.model_type!r}: "
                "use a name from the model's state_dict(), with * for a number"
            )
        styles = dict.fromkeys(matched, style) | styles
    return styles


def their_styles(model: Any, names: Collection[str]) -> dict[str, Style]:
    """The same for transformers' plan, whose * is any part of a name."""
    plan = _TP_PLANS.get(model.config.model_type) or {
        key: _THEIRS[style] for key, style in model._tp_plan.items() if style in _THEIRS
    }
    return {name: plan[key] for key in reversed(list(plan)) for name in _matching(key, r"[^.]+", names)}


def _matching(key: str, wildcard: str, names: Collection[str]) -> list[str]:
    pattern = re.compile(r"(^|\.)" + re.escape(key).replace(r"\*", wildcard) + r"(\.[^.]+)?$")
    return list(filter(pattern.search, names))


def cut(
    name: str, shape: tuple[int, ...], owner: nn.Module, config: Any, style: Style, *, strict: bool
) -> Cut | None:
    """None for a tensor that stays whole. Unless `strict`, so does one that is not made of its style's units."""
    word, *axes = style if isinstance(style, tuple | list) and style else (style,)
    word, axes = str(_THEIRS.get(str(word), word)), axes or [_usual_axis(name, config)]
    if word == "replicate":
        return None
    if word not in ("colwise", "rowwise") or not all(axis in _AXES for axis in axes):
        raise LayoutError(
            f"cannot tell how to split {name!r} of {config.model_type!r} from the style {style!r}: "
            f'it needs "replicate", or "colwise" or "rowwise" with units among {_AXES}. {REMEDY}'
        )
    outputs = word == "colwise"
    if len(shape) < 2 - outputs:
        return None  # A row-wise layer's bias is added once, after the sum.
    transposed = len(shape) == 2 and type(owner).__name__ == "Conv1D"
    dim = int(outputs == transposed)
    sections = _sections(shape[dim], axes, config)
    if sum(section.units * section.width for section in sections) == shape[dim]:
        return Cut(dim, sections)
    if strict:
        raise LayoutError(
            f"a dimension of {shape[dim]} in {name!r} is not made of whole units of {tuple(axes)}. {REMEDY}"
        )
    return None


def expert_cut(name: str, shape: tuple[int, ...], owner: nn.Module) -> Cut | None:
    """transformers' plans only deal out whole experts. Within one, the split is that of any MLP."""
    leaf, transposed = name.rpartition(".")[2], getattr(owner, "is_transposed", False)
    if leaf == "down_proj":
        return Cut(dim := 1 if transposed else 2, (Section("mlp", shape[dim]),))
    dim = len(shape) - 1 if transposed else 1
    if leaf.removesuffix("_bias") in ("gate_proj", "up_proj"):
        return Cut(dim, (Section("mlp", shape[dim]),))
    if leaf.removesuffix("_bias") != "gate_up_proj":
        return None
    half = Section("mlp", shape[dim] // 2)
    return Cut(dim, (half, half) if getattr(owner, "is_concatenated", True) else (half._replace(width=2),))


def _sections(size: int, axes: list[str], config: Any) -> tuple[Section, ...]:
    if set(axes) == {"heads"} and (heads := _heads(config)):
        return (Section("heads", heads, size // heads // len(axes)),) * len(axes)
    if set(axes) <= {"heads", "kv_heads"}:
        heads, kv_heads, _ = attention(config)
        width = size // sum(heads if axis == "heads" else kv_heads for axis in axes)
        return tuple(
            Section(a, heads, width) if a == "heads" else Section(a, kv_heads, width, heads) for a in axes
        )
    return (Section(axes[0], size // len(axes)),) * len(axes) if len(set(axes)) == 1 else ()


def _heads(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", None)
    return heads if isinstance(heads, int) else 0


def _usual_axis(name: str, config: Any) -> str:
    """transformers' plans name no units, as they serve only degrees that divide everything."""
    if re.search(r"(attn|attention|mixer)\.", name) and _heads(config):
        return "kv_heads" if re.search(r"\.[kv]_proj\.", name) else "heads"
    return "mlp" if re.search(r"\.(mlp|feed_forward)\.(?!shared_expert)", name) else "features"
