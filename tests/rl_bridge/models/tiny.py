"""Tiny random models, and transformers' own results for them."""

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIZES = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 53,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama-narrow": ("llama", {"intermediate_size": 3, "vocab_size": 6, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 4, "head_dim": 8, "num_key_value_heads": 3}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 10, "attention_bias": True, "tie_word_embeddings": True}),
}

# The grouped kernel refuses odd widths.
_SPARSE = {"num_experts": 5, "num_experts_per_tok": 2, "experts_implementation": "eager"}
# Those that `Generator` does not decode.
OTHERS = {
    "gpt2": ("gpt2", {"n_inner": 37, "n_positions": 16, "num_key_value_heads": 6}),
    "mixtral": ("mixtral", _SPARSE | {"tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        _SPARSE | {"num_hidden_layers": 3, "mlp_only_layers": [1], "moe_intermediate_size": 7, "head_dim": 8},
    ),
}


def config(variant, **changes):
    model_type, options = (VARIANTS | OTHERS).get(variant, (variant, {"pad_token_id": 0}))
    return transformers.AutoConfig.for_model(model_type, **_SIZES | options | changes)


def model(variant, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config(variant, **changes))
    for parameter in model.parameters():  # Biases start as zeros and norms as ones, which would hide faults.
        parameter.data.normal_(std=0.5)
    return model.eval().requires_grad_(False)


def checkpoint(model):
    """Full tensors, under the names and in the shapes that `save_pretrained` gives them."""
    return revert_weight_conversion(model, model.state_dict())


def cut(full, shard):
    return full[tuple(slice(o, o + n) for o, n in zip(shard.offset, shard.tensor.shape, strict=True))]


def each(shards):
    return shards if isinstance(shards, list) else [shards]


def assert_exact(weights, full):
    for name, shards in weights.items():
        for shard in each(shards):
            assert shard.global_shape == full[name].shape, name
            assert torch.equal(shard.tensor, cut(full[name], shard)), name


def fill(shards, full):
    for name, shard in shards.items():
        shard.tensor.copy_(cut(full[name], shard))


def greedy(model, prompt, count):
    """One prompt at a time, with no cache and no padding."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax().item())
    return tokens[len(prompt) :]
