"""How one side spreads a model over its ranks."""

import functools
import math
import re
from typing import NamedTuple

import msgspec
import numpy as np

from resilience import Box, split
from resilience._layout import Kind, Names, ShardLayout, whole

from ...models import Cut, Section
from .model import Model

_MAX_RANKS = 1 << 16
_FIRST, _LAST, _EVERY = -1, -2, -3  # the stage of a tensor outside the layers
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks|block)\.(\d+)\.")
_EXPERT = re.compile(r"(?:^|\.)experts\.(?:(\d+)\.)?")
_FIRST_STAGE = re.compile(r"embed(?!_out)|wte|wpe")
# For tensors that transformers does not describe.
# Module -> the dimension that tensor parallelism cuts, and the heads that it keeps whole.
_CUTS: dict[str, tuple[int, str | None]] = {
    **dict.fromkeys(["q_proj", "q_b_proj", "kv_b_proj"], (0, "heads")),
    **dict.fromkeys(["k_proj", "v_proj"], (0, "kv_heads")),
    "o_proj": (1, "heads"),
    **dict.fromkeys(["gate_proj", "up_proj", "gate_up_proj", "qkv_proj", "w1", "w3", "fc1"], (0, None)),
    **dict.fromkeys(["down_proj", "out_proj", "w2", "fc2"], (1, None)),
    **dict.fromkeys(["embed_tokens", "lm_head", "wte"], (0, None)),
}


class Parallel(msgspec.Struct, frozen=True):
    """Ranks are numbered with `replicas` outermost and `tp` innermost. `ep` regroups the ranks of a stage."""

    replicas: int = 1
    pp: int = 1
    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    ep: int = 1
    per_host: int = 1

    @classmethod
    def parse(cls, text: str) -> "Parallel":
        degrees: dict[str, int] = {}
        for item in re.sub(r"\s*=\s*", "=", text.lower()).replace(",", " ").split():
            key, _, value = item.replace("per-host", "per_host").partition("=")
            if key not in cls.__struct_fields__:
                raise ValueError(
                    f"cannot read {item!r} in the layout {text!r}: write it like fsdp=8,tp=2, with any of "
                    f"{', '.join(cls.__struct_fields__)}. HSDP is replicas with fsdp"
                )
            if key in degrees or not re.fullmatch(r"[1-9][0-9]{0,8}", value):
                raise ValueError(f"the layout {text!r} must give {key} once, as a whole number from 1")
            degrees[key] = int(value)
        sharded = degrees.get("fsdp", 1) * degrees.get("tp", 1)
        made = cls(**{"dp": max(1, degrees.get("ep", 1) // sharded), **degrees})
        if made.dp * sharded % made.ep:
            raise ValueError(
                f"in the layout {text!r}, ep must divide dp * fsdp * tp, which is {made.dp * sharded}"
            )
        if made.ranks > _MAX_RANKS:
            raise ValueError(f"the layout {text!r} has {made.ranks} ranks, and the limit is {_MAX_RANKS}")
        return made

    def __str__(self) -> str:
        return (
            ",".join(f"{key}={n}" for key, n in msgspec.structs.asdict(self).items() if n > 1) or "one rank"
        )

    @property
    def ranks(self) -> int:
        return self.replicas * self.pp * self.dp * self.fsdp * self.tp

    @property
    def hosts(self) -> int:
        return -(-self.ranks // self.per_host)


class _Form(NamedTuple):
    """All that decides a tensor's box on a rank that has it."""

    dtype: str
    shape: tuple[int, ...]
    expert: bool
    packed: bool  # every expert in one tensor, along dimension 0
    cut: Cut | None
    alias_of: str | None


class _Seat(NamedTuple):
    """A rank's (index, degree) in each way of cutting."""

    tp: tuple[int, int]
    fsdp: tuple[int, int]
    ep: tuple[int, int]


class Placement:
    """A model, sorted once so that a rank's layout takes no step for each tensor."""

    def __init__(self, model: Model) -> None:
        self._names = np.array(list(model.tensors), object)
        forms: dict[_Form, int] = {}
        rows = []
        self.uncut = 0  # matrices that tensor parallelism has no rule for
        for name in model.tensors:
            form, layer, expert = _described(model, name) or _guessed(model, name)
            self.uncut += form.cut is None and len(form.shape) > 1
            rows.append((forms.setdefault(form, len(forms)), layer, expert))
        self._forms = list(forms)
        self._index, self._layers, self._experts = np.array(rows).T

    def layouts(self, parallel: Parallel) -> list[ShardLayout]:
        """By rank. Ranks that hold the same share one."""
        p, layers, experts = parallel, int(self._layers.max()) + 1, int(self._experts.max()) + 1
        if p.pp > max(1, layers):
            raise ValueError(f"pp={p.pp} is more than the model's {max(0, layers)} layers")
        if p.ep > 1 and not any(form.expert for form in self._forms):
            raise ValueError(f"ep={p.ep} needs a model with experts, and this one has none")

        @functools.cache
        def select(stage: int, group: int) -> tuple[Names, np.ndarray]:
            own = split(max(0, layers), p.pp)[stage]
            here = _within(self._layers, own)
            here |= (self._layers == _FIRST) & (stage == 0) | (self._layers == _LAST) & (stage == p.pp - 1)
            here |= self._layers == _EVERY
            here &= (self._experts < 0) | _within(self._experts, split(experts, p.ep)[group])
            return Names(self._names[here]), self._index[here]

        @functools.cache
        def layout(stage: int, dense: _Seat, sparse: _Seat) -> ShardLayout:
            kinds = [_kind(form, sparse if form.expert else dense, p.pp) for form in self._forms]
            return ShardLayout.of(*select(stage, sparse.ep[0]), kinds)

        # Expert parallelism takes its ranks from tp first, then from fsdp, then from dp.
        of_tp = math.gcd(p.ep, p.tp)
        of_fsdp = math.gcd(p.ep // of_tp, p.fsdp)
        of_dp = p.ep // of_tp // of_fsdp
        return [
            layout(
                stage,
                _Seat((t, p.tp), (f, p.fsdp), (0, 1)),
                _Seat(
                    (t // of_tp, p.tp // of_tp),
                    (f // of_fsdp, p.fsdp // of_fsdp),
                    ((d % of_dp * of_fsdp + f % of_fsdp) * of_tp + t % of_tp, p.ep),
                ),
            )
            for _, stage, d, f, t in np.ndindex(p.replicas, p.pp, p.dp, p.fsdp, p.tp)
        ]


def _within(values: np.ndarray, span: range) -> np.ndarray:
    return (span.start <= values) & (values < span.stop)


def _described(model: Model, name: str) -> tuple[_Form, int, int] | None:
    """A tensor's form, layer and expert, as `models.layout` has them."""
    dtype, shape = msgspec.structs.astuple(model.tensors[name])
    item = model.catalogue.items.get(name) if model.catalogue else None
    if item is None or item.shape != shape:
        return None
    form = _Form(
        dtype, shape, item.stacked or item.expert is not None, item.stacked, item.cut, model.tied.get(name)
    )
    return form, _EVERY if item.layer is None else item.layer, -1 if item.expert is None else item.expert


def _guessed(model: Model, name: str) -> tuple[_Form, int, int]:
    """The same from its name alone."""
    dtype, shape = msgspec.structs.astuple(model.tensors[name])
    layer, expert = _LAYER.search(name), _EXPERT.search(name)
    packed = expert is not None and not expert[1] and len(shape) > 1
    dim, axis = next((_CUTS[part] for part in name.split(".")[-2:] if part in _CUTS), (len(shape), None))
    cut, heads = None, model.config.num_attention_heads
    if (dim := dim + packed) < len(shape):
        section = Section("features", shape[dim])
        if axis and heads:
            count = (model.config.num_key_value_heads if axis == "kv_heads" else None) or heads
            if shape[dim] % count == 0 and heads % count == 0:
                section = Section(axis, count, shape[dim] // count, heads)
        cut = Cut(dim, (section,))
    return (
        _Form(dtype, shape, expert is not None, packed, cut, model.tied.get(name)),
        int(layer[1]) if layer else _FIRST if _FIRST_STAGE.search(name) else _LAST,
        int(expert[1]) if expert and expert[1] else -1,
    )


def _kind(form: _Form, seat: _Seat, stages: int) -> Kind:
    box = whole(form.shape)
    if form.packed:
        own = split(form.shape[0], seat.ep[1])[seat.ep[0]]
        box = box.along(0, own.start, own.stop)
    boxes = form.cut.boxes(box, *seat.tp) if form.cut else (box,)
    chunks = (_chunk(box, *seat.fsdp) if box.shape else box for box in boxes)
    alias_of = form.alias_of if stages == 1 else None
    return Kind(form.dtype, form.shape, tuple(box for box in chunks if box.numel), None, alias_of)


def _chunk(box: Box, index: int, count: int) -> Box:
    """Rows as FSDP2 deals them, by `torch.chunk`."""
    start, rows = box.offset[0], box.shape[0]
    step = -(-rows // count)
    return box.along(0, start + min(rows, index * step), start + min(rows, (index + 1) * step))
