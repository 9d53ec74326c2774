"""A checkpoint's tensors from its config.json, by way of transformers' own model."""

import importlib.util
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from resilience import LayoutError

from ... import models

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 26)]
_MAX_TENSORS = 2_000_000
_BUILT_AS = {"kimi_k2": "deepseek_v3"}  # its repository has DeepSeek's code under another name


class General(msgspec.Struct, kw_only=True):
    """What is used of any config, and the sizes that could make a model too large to build."""

    dtype: str | None = None
    torch_dtype: str | None = None
    quantization_config: Any = None
    tie_word_embeddings: bool | None = None
    num_attention_heads: Size | None = None
    num_key_value_heads: Size | None = None
    vocab_size: Size | None = None
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=1 << 12)] | None = None
    text_config: "General | None" = None


def config_class(config: Mapping[str, Any]) -> Any:
    """None if transformers is not installed, or does not know the type."""
    if importlib.util.find_spec("transformers") is None:
        return None
    from transformers import CONFIG_MAPPING

    name = _BUILT_AS.get(name := str(config.get("model_type")), name)
    return CONFIG_MAPPING[name] if name in CONFIG_MAPPING else None  # noqa: SIM401 (its `get` knows no name)


def catalogue(config: Mapping[str, Any]) -> models.Catalogue:
    if (cls := config_class(config)) is None:
        found = (
            f"its model_type is {config['model_type']!r}"
            if "model_type" in config
            else "it has no model_type"
        )
        raise LayoutError(
            f"{found}, and shapes follow from a config only for the types of the installed transformers "
            "(pip install '.[models]' in rl-bridge's clone); give the model's safetensors files, or its folder"
        )
    width = cls.attribute_map.get("hidden_size", "hidden_size")
    if isinstance(getattr(cls, width, None), int) and not cls.sub_configs and width not in config:
        raise LayoutError(f"it lacks {width}")  # transformers would quietly build its default model
    left_out = ("model_type", "quantization_config", "dtype", "torch_dtype", "auto_map")
    try:
        made = cls(**{key: value for key, value in config.items() if key not in left_out})
    except Exception as error:  # Each config checks its fields in its own way.
        raise LayoutError(" ".join(str(error).split())) from None
    text = vars(made.get_text_config())
    experts = max((n for key, n in text.items() if key.endswith("experts") and isinstance(n, int)), default=0)
    if 3 * experts * (layers := text.get("num_hidden_layers") or 1) > _MAX_TENSORS:
        raise LayoutError(f"{experts} experts in {layers} layers are too many; check both")
    return models.catalogue(made)
