"""Turns a transformers model into one rank of a tensor-parallel one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn import functional

from resilience import LayoutError

from ._catalogue import meta_model
from ._config import check_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Total = Callable[[torch.Tensor], torch.Tensor]  # the sum over the ranks
_ATTENTION = "rl_bridge_uneven"
_DENSE = ("llama", "mistral", "qwen2", "qwen3")


def check_decodable(config: "PreTrainedConfig") -> None:
    remedy = "sync into transformers' own model, or into your engine's tensors with models.layout"
    check_dense(config, "models.Generator decodes", remedy)


def check_dense(config: "PreTrainedConfig", what: str, remedy: str) -> None:
    check_config(config)
    if getattr(config, "quantization_config", None):  # its checkpoint's codes would be taken for weights
        raise LayoutError(
            f"a quantised {config.model_type!r} model cannot be run here: "
            "use its plain weights, and `del config.quantization_config`"
        )
    if config.model_type not in _DENSE:
        raise LayoutError(f"{what} only {', '.join(_DENSE)}, not {config.model_type!r}: {remedy}")


class _Embedding(nn.Module):
    """Each rank looks up the tokens that it holds and contributes zeros for the rest."""

    def __init__(self, full: nn.Embedding, vocab: Sequence[int], total: Total) -> None:
        super().__init__()
        self.weight, self.total = full.weight, total
        rows = torch.full((full.num_embeddings,), -1)
        rows[list(vocab)] = torch.arange(len(vocab))
        padding = -1 if full.padding_idx is None else int(rows[full.padding_idx])
        self.rows, self.padding_row = rows.to(self.weight.device), None if padding < 0 else padding

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rows = self.rows[tokens]
        mine = rows >= 0
        hidden = self.weight.new_zeros(*tokens.shape, self.weight.shape[1])
        hidden[mine] = functional.embedding(rows[mine], self.weight, self.padding_row)
        return self.total(hidden)


class _Summed(nn.Module):
    """A linear layer whose inputs are split over the ranks. The bias is added once, after the sum."""

    def __init__(self, linear: nn.Linear, total: Total) -> None:
        super().__init__()
        self.weight, self.bias, self.total = linear.weight, linear.bias, total

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        total = self.total(functional.linear(inputs, self.weight))
        return total if self.bias is None else total + self.bias


def _without_heads(o_proj: _Summed, hidden_states: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
    """Attention on a rank that has no heads: it only takes part in the sums."""
    return o_proj(hidden_states[..., :0]), None


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    from transformers import AttentionInterface

    # A rank's query heads may share its KV heads unequally, which grouped-query kernels cannot express.
    key, value = key[:, module.kv_of_head], value[:, module.kv_of_head]
    return AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)


def tensor_parallel(
    config: "PreTrainedConfig",
    parameters: Mapping[str, nn.Parameter],
    heads: Sequence[int],
    vocab: Sequence[int],
    total: Total,
) -> Any:
    """The model for causal language modelling, on a rank's own parameters. Its head gives the rank's logits."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_ATTENTION, _attend)
    AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
    model = meta_model(config, attn_implementation=_ATTENTION)
    for name, parameter in parameters.items():
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, parameter)

    body, device = model.model, model.lm_head.weight.device
    kv_heads = torch.tensor(heads) // (config.num_attention_heads // config.num_key_value_heads)
    kv_of_head = kv_heads.unique(return_inverse=True)[1].to(device)
    body.rotary_emb = type(body.rotary_emb)(model.config).to(device)
    body.embed_tokens = _Embedding(body.embed_tokens, vocab, total)
    for layer in body.layers:
        layer.mlp.down_proj = _Summed(layer.mlp.down_proj, total)
        attention = layer.self_attn
        attention.o_proj = _Summed(attention.o_proj, total)
        attention.kv_of_head, attention.num_key_value_groups = kv_of_head, 1
        if not heads:
            attention.forward = functools.partial(_without_heads, attention.o_proj)
    return model
