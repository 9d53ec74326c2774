"""PEFT models, read as the base model with updates to merge, or as the adapter alone.

peft is never imported here: whoever has such a model has loaded it.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from resilience import LayoutError

from .names import Named, Source, is_a

SAVED = "base_model.model."  # PEFT saves every name of an adapter under this
_FACTORS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_REMEDY = 'publish the adapter alone with lora="adapter", or publish a copy that PEFT has merged'


class LoraUpdate(NamedTuple):
    """`scale * B @ A` for one weight, with the factors by their names in the PEFT model."""

    weight: str
    b: str
    a: str
    scale: float
    transposed: bool
    rounded: bool  # to the weight's dtype before it is added, as PEFT does for embeddings
    experts: int = 0  # for a stack of matrices, each with its own part of the factors


def merged(source: Source) -> tuple[Source, list[LoraUpdate]]:
    """The base model, and the updates that make its weights what the model computes with."""
    through = passages(source)
    updates = [
        update._replace(weight=base_name(update.weight, through) or "")
        for prefix, layer in lora_layers(source)
        for update in _updates(prefix, layer)
    ]
    base = Source(
        source.root,
        source.prefix,
        tensors=[(bare, t) for name, t in source.tensors if (bare := base_name(name, through))],
        buffers=[bare for name in source.buffers if (bare := base_name(name, through))],
        configured=[(bare, m) for at, m in source.configured if (bare := base_name(at, through)) is not None],
    )
    return base, updates


def adapter(source: Source) -> tuple[Named, list[str]]:
    """The active adapter under the names that PEFT saves it with, and what is trained outside it."""
    through, layers = passages(source), dict(lora_layers(source))
    wrappers = {prefix: module for prefix, module in source.peft if prefix + "modules_to_save." in through}
    active = sorted({name for layer in layers.values() for name in layer.active_adapters})
    if len(active) != 1:
        raise LayoutError(f"an adapter travels alone, but the active ones are {active}: call set_adapter")
    for prefix, layer in layers.items():
        if layer.merged:
            raise LayoutError(
                f"the adapter of {prefix[:-1]!r} is merged into its base: call unmerge_adapter()"
            )
    roots = tuple(prefix + SAVED for prefix, keep in through.items() if keep == "base_model")
    configs = (vars(module).get("peft_config", {}) for module in source.root.modules())
    bias = next((config[active[0]].bias for config in configs if active[0] in config), "none")

    def saved(name: str) -> str | None:
        parts, prefix = name.split("."), ""
        for at, part in enumerate(parts):
            rest = parts[at + 1 :]
            if prefix in layers and part in _FACTORS:
                tail = [] if part == "lora_magnitude_vector" else rest[1:]
                return prefix + ".".join([part, *tail]) if rest[0] == active[0] else None
            if prefix in wrappers:
                return (
                    prefix + ".".join(rest[1:]) if [part, rest[0]] == ["modules_to_save", *active] else None
                )
            prefix += part + "."
        beside = name.removesuffix("base_layer.bias") in layers
        return name if (bias == "all" and parts[-1] == "bias") or (bias == "lora_only" and beside) else None

    named, strays = [], []
    for name, tensor in source.tensors:
        if not name.startswith(roots or "") or name.startswith("v_head."):
            continue
        front = "" if roots else SAVED  # transformers' `add_adapter` leaves the model without a wrapper
        if known := saved(name):
            named.append((front + known, tensor))
        elif tensor.requires_grad and base_name(name, through):
            strays.append(front + name)
    return named, strays


def lora_layers(source: Source) -> Iterator[tuple[str, Any]]:
    return (found for found in source.peft if is_a(type(found[1]), "peft.tuners.lora.layer", "LoraLayer"))


def passages(source: Source) -> dict[str, str]:
    """For each of PEFT's modules, by its prefix, the one child that stands for it in the base model."""
    through = {}
    for prefix, module in source.peft:
        cls, children = type(module), module._modules
        if "base_model" in children and "prompt_encoder" not in children:
            through[prefix] = "base_model"
        elif is_a(cls, "peft.tuners.tuners_utils", "BaseTuner") and "model" in children:
            through[prefix] = "model"
        elif is_a(cls, "peft.tuners.lora.layer", "LoraLayer"):
            through[prefix] = "base_layer"
        elif is_a(cls, "peft.utils.other", "ModulesToSaveWrapper"):
            active = [] if module.disable_adapters else module.active_adapters
            own = active and all(name in module.modules_to_save for name in active)
            through[prefix] = "modules_to_save" if own else "original_module"
            through[prefix + "modules_to_save."] = active[0] if own else ""
        else:
            what = "prompt learning" if "prompt_encoder" in children else f"{cls.__module__}.{cls.__name__}"
            raise LayoutError(
                f"{prefix[:-1] or 'the model'!r} uses {what}, and of PEFT's methods only LoRA and "
                "modules_to_save are known: pass a copy that PEFT has merged, or a mapping of its tensors"
            )
    return through


def base_name(name: str, through: dict[str, str]) -> str | None:
    """A tensor's name in the base model, if it has one."""
    kept, prefix = [], ""
    for part in name.split("."):
        if prefix not in through:
            kept.append(part)
        elif part != through[prefix]:
            return None
        prefix += part + "."
    return ".".join(kept)


def unmergeable(name: str, why: str, remedy: str = _REMEDY) -> LayoutError:
    return LayoutError(f"cannot merge the LoRA of {name!r}: {why}; {remedy}")


def _updates(prefix: str, layer: Any) -> Iterator[LoraUpdate]:
    refuse = functools.partial(unmergeable, prefix[:-1])
    if layer.merged and layer.disable_adapters:
        raise refuse("it is both merged and disabled", "call unmerge_adapter()")
    if layer.merged or layer.disable_adapters:
        return  # its forward pass uses the base weight as it is
    lora = sys.modules["peft.tuners.lora.layer"]
    for name in layer.active_adapters:
        if name not in layer.scaling:
            continue
        if not isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper):
            kind = f"{type(layer).__module__}.{type(layer).__name__}"
            raise refuse(
                f"it is a {kind}, not a linear layer or an embedding on a base that is not quantised"
            )
        if variant := layer.lora_variant.get(name):
            raise refuse("it uses DoRA" if layer.use_dora[name] else f"it uses {type(variant).__name__}")
        if layer.lora_bias.get(name):
            raise refuse("it has lora_bias=True")
        scale, weight = float(layer.scaling[name]), f"{prefix}base_layer.weight"
        b, a = (f"{prefix}lora_{factor}.{name}.weight" for factor in "BA")
        if isinstance(layer, lora.Embedding):
            b, a = (f"{prefix}lora_embedding_{factor}.{name}" for factor in "BA")
            yield LoraUpdate(weight, b, a, scale, True, True)
        elif isinstance(layer, lora.Linear):
            yield LoraUpdate(weight, b, a, scale, bool(layer.fan_in_fan_out), False)
        else:  # Each parameter of a module has a wrapper of its own, around those of the others.
            path, inner = f"{prefix}base_layer.", layer.base_layer
            while isinstance(inner, lora.LoraLayer):
                path, inner = path + "base_layer.", inner.base_layer
            experts = layer.num_experts if layer.num_experts > 1 else 0
            transposed = bool(experts) and not getattr(layer, "_did_swap_in_out_features", False)
            yield LoraUpdate(path + layer.parameter_name, b, a, scale, transposed, True, experts)
