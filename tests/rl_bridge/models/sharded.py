"""Logits as an engine would compute them: each rank from its own tensors alone, with sums between them.

Nothing is put back together first, so a layout that cuts a head or parts a unit from its pair fails here.
"""

import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half


def logits(config, ranks, tokens):
    """`ranks` has a layout and a dict of tensors for each rank."""
    stages = {}
    for layout, tensors in ranks:
        stages.setdefault(layout.units["layers"], []).append((layout.units, tensors))
    first, last = next(iter(stages.values())), next(reversed(stages.values()))
    gpt2 = config.model_type == "gpt2"

    x = torch.cat([w["transformer.wte.weight" if gpt2 else "model.embed_tokens.weight"] for _, w in first])
    x = x[tokens] + (first[-1][1]["transformer.wpe.weight"][: len(tokens)] if gpt2 else 0)
    for layers, stage in stages.items():
        for layer in layers:
            prefix = f"transformer.h.{layer}." if gpt2 else f"model.layers.{layer}."
            own = [(u, {n.removeprefix(prefix): t for n, t in w.items()}) for u, w in stage]
            for block, bias in _GPT2 if gpt2 else _LLAMA:
                x = x + sum(block(config, layer, *rank, x) for rank in own) + own[-1][1].get(bias, 0)
    norm = "transformer.ln_f" if gpt2 else "model.norm"
    return torch.cat([_norm(config, w, norm, x) @ w["lm_head.weight"].T for _, w in last], dim=1)


def _norm(config, w, name, x):
    if config.model_type == "gpt2":
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])
    return functional.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], config.rms_norm_eps)


def _linear(w, name, x):
    return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def _attend(q, k, v, window=None):
    """Each is (tokens, heads, width)."""
    back = torch.arange(len(q))[:, None] - torch.arange(len(q))
    mask = (back >= 0) & (back < (window or len(q)))
    scores = torch.einsum("thd,shd->hts", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hts,shd->thd", scores.masked_fill(~mask, -torch.inf).softmax(-1), v).flatten(1)


def _gpt2_attention(config, layer, units, w, x):
    qkv = _norm(config, w, "ln_1", x) @ w["attn.c_attn.weight"] + w["attn.c_attn.bias"]
    q, k, v = qkv.view(len(x), 3, len(units["heads"]), config.n_embd // config.n_head).unbind(1)
    return _attend(q, k, v) @ w["attn.c_proj.weight"]


def _gpt2_mlp(config, layer, units, w, x):
    inner = _norm(config, w, "ln_2", x) @ w["mlp.c_fc.weight"] + w["mlp.c_fc.bias"]
    return functional.gelu(inner, approximate="tanh") @ w["mlp.c_proj.weight"]


def _attention(config, layer, units, w, x):
    x = _norm(config, w, "input_layernorm", x)
    cos, sin = (t[0, :, None] for t in LlamaRotaryEmbedding(config)(x, torch.arange(len(x))[None]))
    q, k, v = (_linear(w, f"self_attn.{n}_proj", x).unflatten(1, (-1, cos.shape[-1])) for n in "qkv")
    if "self_attn.q_norm.weight" in w:
        q, k = _norm(config, w, "self_attn.q_norm", q), _norm(config, w, "self_attn.k_norm", k)
    q, k = (t * cos + rotate_half(t) * sin for t in (q, k))
    per_kv = config.num_attention_heads // config.num_key_value_heads
    kv = [units["kv_heads"].index(head // per_kv) for head in units["heads"]]
    types = getattr(config, "layer_types", None)
    window = None if types and types[layer] == "full_attention" else getattr(config, "sliding_window", None)
    return _attend(q, k[:, kv], v[:, kv], window) @ w["self_attn.o_proj.weight"].T


def _gated(w, prefix, x, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = (f"{prefix}.{name}" for name in names)
    return (functional.silu(_linear(w, gate, x)) * _linear(w, up, x)) @ w[f"{down}.weight"].T


def _mlp(config, layer, units, w, x):
    x = _norm(config, w, "post_attention_layernorm", x)
    if "mlp.down_proj.weight" in w:
        return _gated(w, "mlp", x)
    mixtral = config.model_type == "mixtral"
    block, names = ("block_sparse_moe", [("w1", "w3", "w2")]) if mixtral else ("mlp", [])
    shares, chosen = _linear(w, f"{block}.gate", x).softmax(-1).topk(config.num_experts_per_tok)
    if mixtral or config.norm_topk_prob:
        shares = shares / shares.sum(-1, keepdim=True)
    return sum(
        (shares * (chosen == e)).sum(-1, keepdim=True) * _gated(w, f"{block}.experts.{e}", x, *names)
        for e in units["experts"]
    )


_GPT2 = [(_gpt2_attention, "attn.c_proj.bias"), (_gpt2_mlp, "mlp.c_proj.bias")]
_LLAMA = [(_attention, "self_attn.o_proj.bias"), (_mlp, "mlp.down_proj.bias")]
