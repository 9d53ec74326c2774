"""A model's tensors, from a config, safetensors headers, a folder or the hub."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from resilience import LayoutError
from transport._runtime import DTYPES

from ...models import Catalogue
from ..checkpoints import files
from ..checkpoints.files import TensorSpec
from . import configs

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass
class Model:
    """What a plan needs to know of a model."""

    tensors: dict[str, TensorSpec]
    config: configs.General
    catalogue: Catalogue | None  # what transformers knows of the architecture
    tied: dict[str, str]  # a tensor's later names, to its first
    notes: list[str]

    @property
    def nbytes(self) -> int:
        distinct = (tensor for name, tensor in self.tensors.items() if name not in self.tied)
        return sum(math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize for tensor in distinct)


def load(sources: list[str], dtype: str | None = None) -> Model:
    """`dtype` replaces that of floating-point tensors."""
    config: Path | None = None
    stored: dict[str, TensorSpec] = {}
    for source in sources:
        for path in _paths(source, stored):
            if not files.is_json(path):
                _add(stored, files.header(path), path)
            elif "weight_map" in files.json_object(path):
                for shard in sorted(set(files.weight_map(path).values())):
                    _add(stored, files.header(shard), shard)
            elif config:
                raise ValueError(f"both {config} and {path} are configs; give one model")
            else:
                config = path
    try:
        return build(files.json_object(config) if config else {}, stored, dtype)
    except (LayoutError, msgspec.ValidationError) as error:
        raise ValueError(f"cannot use {config or sources[0]}: {error}") from None


def build(config: Mapping[str, Any], stored: Mapping[str, TensorSpec], dtype: str | None = None) -> Model:
    """Stored tensors are taken as they are. Without any, they are worked out from the config."""
    if dtype is not None and (dtype not in DTYPES or not DTYPES[dtype].is_floating_point):
        raise ValueError(
            f"{dtype!r} is not a floating-point dtype of torch, such as bfloat16 or float8_e4m3fn"
        )
    general, catalogue, notes = msgspec.convert(config, configs.General, strict=False), None, []
    if stored:
        with contextlib.suppress(LayoutError):  # The files are enough without it.
            catalogue = configs.catalogue(config) if config else None
        tensors = {
            name: TensorSpec(dtype, t.shape) if dtype and DTYPES[t.dtype].is_floating_point else t
            for name, t in stored.items()
        }
    else:
        catalogue, text = configs.catalogue(config), general.text_config or general
        stated = general.dtype or general.torch_dtype or text.dtype or text.torch_dtype
        if not dtype and stated and stated not in DTYPES:
            raise LayoutError(f"its dtype {stated!r} is not one of torch's; correct it, or pass --dtype")
        if not dtype and (general.quantization_config or not stated):
            why = "is of a quantised checkpoint" if general.quantization_config else "states no dtype"
            notes.append(f"The config {why}. This plan is for plain {stated or 'bfloat16'}; see --dtype.")
        tensors = {
            n: TensorSpec(dtype or stated or "bfloat16", item.shape) for n, item in catalogue.items.items()
        }
    if catalogue:
        tied = {name: item.tied_to for name, item in catalogue.items.items() if item.tied_to in tensors}
    else:
        tied = {_HEAD: _EMBEDDING} if general.tie_word_embeddings and _EMBEDDING in tensors else {}
    for name, original in tied.items():  # A checkpoint may lack it, and it must come after its original.
        tensors[name] = tensors.pop(name, tensors[original])
    model = Model(tensors, general, catalogue, tied, notes)
    if not model.nbytes:
        raise LayoutError("its tensors have no elements")
    return model


def _add(stored: dict[str, TensorSpec], found: Mapping[str, TensorSpec], path: object) -> None:
    if twice := stored.keys() & found.keys():
        raise ValueError(
            f"{min(twice)!r} is in {path} and in an earlier file; give the files of one checkpoint"
        )
    stored.update(found)


def _paths(source: str, stored: dict[str, TensorSpec]) -> list[Path]:
    path = files.local(source) or _from_hub(source, stored)
    if found := [*path.glob("config.json"), *files.weights_in(path)] if path.is_dir() else [path]:
        return found
    raise ValueError(f"the folder {source} has neither a config.json nor safetensors files")


def _from_hub(name: str, stored: dict[str, TensorSpec]) -> Path:
    """Its config. Headers take a request for each file, so they are read only for an unknown architecture."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise ValueError(
            f"there is no file or folder {name}; for the hub, pip install '.[models]' in rl-bridge's clone"
        ) from None
    try:
        config = Path(hub.hf_hub_download(name, "config.json"))
        if not configs.config_class(files.json_object(config)):
            for file in hub.get_safetensors_metadata(name).files_metadata.values():
                described = {key: TensorSpec(t.dtype, tuple(t.shape)) for key, t in file.tensors.items()}
                _add(stored, files.in_torch(described, name), name)
    except Exception as error:  # The hub and its HTTP client each have errors of their own.
        raise ValueError(
            f"there is no file or folder {name}, and the hub did not supply it: {error}"
        ) from None
    return config
