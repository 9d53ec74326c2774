"""What must hold for a Megatron model's weights to be those of the Hugging Face model."""

import inspect
from collections.abc import Mapping
from typing import Any

from resilience import LayoutError

from .. import models

# Megatron's name for each size that decides what a row of a weight means, and transformers' names.
_SIZES = {
    "num_layers": ("num_hidden_layers",),
    "hidden_size": ("hidden_size",),
    "num_attention_heads": ("num_attention_heads",),
    "num_moe_experts": ("n_routed_experts", "num_local_experts", "num_experts"),
}
_OTHER_VALUES = {
    "layernorm_zero_centered_gamma": "its norms' weights are 1 less than a checkpoint's",
    "rotary_interleaved": "the rows of its Q and K are in another order than a checkpoint's",
    "attention_output_gate": "its QKV holds gates too",
}


def check_config(config: Any, hf_config: Any) -> None:
    for option, effect in _OTHER_VALUES.items():
        if getattr(config, option, False):
            raise LayoutError(
                f"this Megatron model has {option}=True, so {effect}: turn it off, or convert the weights "
                "and pass a mapping from checkpoint name to rl_bridge.Shard"
            )
    sizes = (
        _SIZES if config.multi_latent_attention else _SIZES | {"num_query_groups": ("num_key_value_heads",)}
    )
    for ours, names in sizes.items():
        theirs = next((name for name in names if hasattr(hf_config, name)), names[0])
        if getattr(config, ours) != getattr(hf_config, theirs, None):
            raise LayoutError(
                f"the Megatron model has {ours}={getattr(config, ours)}, but hf_config has "
                f"{theirs}={getattr(hf_config, theirs, None)}: pass the config of the same model"
            )


def check_tensors(shapes: Mapping[str, tuple[int, ...]], catalogue: models.Catalogue) -> None:
    """A generator takes only the tensors that it has, so it would run without a bias that only Megatron has."""
    items = catalogue.items
    for name, shape in shapes.items():
        if name not in items or items[name].shape != shape:
            theirs = f"the shape {items[name].shape}" if name in items else "no such tensor"
            raise LayoutError(
                f"the Megatron model has {name!r} of shape {shape}, but the model of hf_config has {theirs}: "
                "give both the same sizes, biases and norms, or leave it out with names="
            )


def check_gathered(given: Any, model: Any) -> None:
    """With `overlap_param_gather`, a step updates only this rank's part of each weight until the next forward pass."""
    # The wrapper's hooks lead to it even if the caller has passed the model inside.
    hooks = filter(inspect.isfunction, model._forward_pre_hooks.values())
    wrapper: Any
    for wrapper in given, *(inspect.getclosurevars(hook).nonlocals.get("self") for hook in hooks):
        if hasattr(wrapper, "bucket_groups") and wrapper.ddp_config.overlap_param_gather:
            _check_buckets(wrapper)


def _check_buckets(wrapper: Any) -> None:
    for group in wrapper.bucket_groups + wrapper.expert_parallel_bucket_groups:
        if not group.param_gather_dispatched:
            raise LayoutError(
                "Megatron's distributed optimizer has not gathered these weights since its last step "
                "(overlap_param_gather): first call start_param_sync(force_sync=True) of each "
                "DistributedDataParallel chunk, on every rank"
            )
        if group.param_gather_handle is not None:
            group.param_gather_handle.wait()
