"""Checked readings of the arguments that every layout takes."""

from typing import Any

from resilience import LayoutError


def check_config(config: Any) -> None:
    if not isinstance(getattr(config, "model_type", None), str):
        raise TypeError(
            f"expected a transformers config, not {type(config).__name__}: "
            "pass model.config or AutoConfig.from_pretrained(name)"
        )


def attention(config: Any) -> tuple[int, int, int]:
    """The number of query heads, the number of KV heads, and the width of each."""
    check_config(config)
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int) or heads < 1:
        raise LayoutError(f"this {config.model_type!r} config has no num_attention_heads to split by")
    kv_heads = getattr(config, "num_key_value_heads", None)
    kv_heads = heads if kv_heads is None else kv_heads
    if kv_heads < 1 or heads % kv_heads:
        raise LayoutError(
            f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}): check the config"
        )
    return heads, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads
