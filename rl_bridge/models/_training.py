"""A dense Llama-family model for `resilience.ntp`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from resilience import LayoutError
from resilience.ntp import Place, Split

from ._catalogue import Catalogue, CatalogueItem, catalogue
from ._config import attention
from ._modules import check_dense, tensor_parallel

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def splits(config: "PreTrainedConfig") -> dict[str, Split | None]:
    """How each tensor of `trainable`'s model is split, for `resilience.ntp.Trainer`."""
    heads = attention(config)[0]

    def split(name: str, entry: CatalogueItem) -> Split | None:
        if name.endswith((".q_norm.weight", ".k_norm.weight")):
            # All heads share it, and each adds to its gradient.
            return Split(0, entry.shape[0], heads, heads)
        if entry.cut is None:
            return None
        dim, ((axis, units, width, _),) = entry.cut
        if axis == "kv_heads":
            return Split(dim, units * width, heads, heads // units)
        return Split(dim, units * width, units)

    return {name: split(name, entry) for name, entry in _catalogue(config).items.items()}


def trainable(
    config: "PreTrainedConfig",
    place: Place,
    weights: Mapping[str, torch.Tensor] | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> Any:
    """transformers' own model, as one rank of a replica. Every rank gets the whole logits.

    `weights` are the full tensors that training starts from. They are needed, and read, only if `place.initial`.
    """
    parameters: dict[str, nn.Parameter] = {}
    for name, entry in _catalogue(config).items.items():
        if entry.tied_to:
            parameters[name] = parameters[entry.tied_to]
        elif place.initial:
            part = place.take(name, _full(weights, name, entry))
            parameters[name] = nn.Parameter(part.to(place.device, dtype))
        else:
            shape = place.take(name, torch.empty(entry.shape, device="meta")).shape
            parameters[name] = nn.Parameter(torch.empty(shape, dtype=dtype, device=place.device))

    heads, vocab = place.units(attention(config)[0]), place.units(config.vocab_size)
    model = tensor_parallel(config, parameters, heads, vocab, place.sum_over_ranks)
    columns = torch.tensor(vocab, dtype=torch.int64, device=place.device)

    def whole_logits(_: nn.Module, inputs: object, own: torch.Tensor) -> torch.Tensor:
        zeros = own.new_zeros(*own.shape[:-1], config.vocab_size)
        return place.sum_over_ranks(zeros.index_copy_(-1, columns, own))

    model.lm_head.register_forward_hook(whole_logits)
    norms = [
        n for layer in model.model.layers for n in (layer.input_layernorm, layer.post_attention_layernorm)
    ]
    for norm in (*norms, model.model.norm):
        norm.register_forward_hook(lambda _, inputs, output: place.copy_to_ranks(output))
    return model.train()


def _catalogue(config: "PreTrainedConfig") -> Catalogue:
    remedy = "describe your own model with resilience.ntp.Split, as docs/ntp.md shows"
    check_dense(config, "models.trainable builds", remedy)
    return catalogue(config)


def _full(weights: Mapping[str, torch.Tensor] | None, name: str, entry: CatalogueItem) -> torch.Tensor:
    if weights is None or name not in weights:
        raise LayoutError(f"training starts from this rank's model, so weights must have the full {name!r}")
    if (full := weights[name]).shape != entry.shape:
        raise LayoutError(
            f"weights[{name!r}] has the shape {tuple(full.shape)}, but by the config {entry.shape}"
        )
    return full
