"""What each of Megatron's weights is called in a Hugging Face checkpoint."""

import re
from collections.abc import Mapping
from typing import TypeAlias

from resilience import LayoutError

# From a module or a tensor in `sharded_state_dict()`, to one name, to those of gate and up, or to those of Q, K and V.
Table: TypeAlias = Mapping[str, str | tuple[str, ...] | None]


def _mlp(source: str, target: str, parts: str = "gate_proj up_proj down_proj") -> Table:
    gate, up, down = (f"{target}.{part}" for part in parts.split())
    return {f"{source}.linear_fc1": (gate, up), f"{source}.linear_fc2": down}


_LLAMA: Table = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
    # The rest lie within a layer. Transformer Engine makes a norm part of the linear layer after it.
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv.layer_norm": "input_layernorm",
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm": "post_attention_layernorm",
    **_mlp("mlp", "mlp"),
}
_QK_NORMS: Table = {
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
}
_EXPERTS: Table = {"mlp.router": "mlp.gate", **_mlp("mlp.experts.experts", "mlp.experts.*")}
_SHARED_EXPERTS: Table = {
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    **_mlp("mlp.shared_experts", "mlp.shared_experts"),
}
_LATENT_ATTENTION: Table = {
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.q_layernorm": "self_attn.q_a_layernorm",
    "self_attention.linear_q_up_proj.layer_norm": "self_attn.q_a_layernorm",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "self_attention.linear_kv_up_proj.layer_norm": "self_attn.kv_a_layernorm",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
}
# What each model type adds to Llama's table.
_FAMILIES: dict[str, Table] = {
    "llama": {},
    "qwen2": {},
    "qwen3": _QK_NORMS,
    "qwen3_moe": {**_QK_NORMS, **_EXPERTS},
    "mixtral": {
        "mlp.router": "block_sparse_moe.gate",
        **_mlp("mlp.experts.experts", "block_sparse_moe.experts.*", "w1 w3 w2"),
    },
    "glm4_moe": {**_QK_NORMS, **_EXPERTS, **_SHARED_EXPERTS},
    "deepseek_v3": {**_LATENT_ATTENTION, **_EXPERTS, **_SHARED_EXPERTS},
}
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")


def table(model_type: str, names: Table | None) -> Table:
    if names is None and model_type not in _FAMILIES:
        raise LayoutError(
            f"Megatron's names are known for {', '.join(_FAMILIES)}, not for {model_type!r}: "
            "give what it adds to Llama's as names=, as docs/trainers.md shows"
        )
    for key, value in (names or {}).items():
        if not (
            value is None or isinstance(value, str) or (isinstance(value, tuple) and len(value) in (2, 3))
        ):
            raise TypeError(f"names[{key!r}] must be a name, a tuple of two or three, or None, not {value!r}")
    return {**_LLAMA, **_FAMILIES.get(model_type, {}), **(names or {})}


def checkpoint_names(key: str, table: Table) -> tuple[str, ...]:
    """With * for the expert. None at all for a tensor that is left out."""
    layer = _LAYER.match(key)
    own = key[layer.end() if layer else 0 :].replace(".layer_norm_", ".layer_norm.")
    if any(value is None and f"{own}.".startswith(f"{start}.") for start, value in table.items()):
        return ()
    module, _, leaf = own.rpartition(".")
    found, ending = (table[own], "") if own in table else (table.get(module), f".{leaf}")
    if not found or ending not in ("", ".weight", ".bias"):
        raise LayoutError(
            f"Megatron's {key!r} has no known name in this checkpoint: "
            f"give one as names={{{own!r}: ...}}, or None to leave it out"
        )
    prefix = f"model.layers.{layer[1]}." if layer else ""
    return tuple(prefix + name + ending for name in ((found,) if isinstance(found, str) else found))
