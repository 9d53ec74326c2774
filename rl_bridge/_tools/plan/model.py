"""A model's tensors, from a config, safetensors headers, a folder or the hub."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from resilience import LayoutError
from transport._runtime import DTYPES

from ...models import Catalogue
from . import configs, files
from .files import PlanError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


@dataclass
class Model:
    tensors: dict[str, Tensor]
    heads: int | None = None
    kv_heads: int | None = None
    catalogue: Catalogue | None = None  # what transformers knows of the architecture
    tied: dict[str, str] = field(default_factory=dict)  # a tensor's later names, to its first
    notes: list[str] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(
            math.prod(shape) * DTYPES[dtype].itemsize
            for name, (dtype, shape) in self.tensors.items()
            if name not in self.tied
        )


def load(sources: list[str], dtype: str | None = None) -> Model:
    """`dtype` replaces that of floating-point tensors."""
    config: Path | None = None
    stored: dict[str, Tensor] = {}
    for source in sources:
        for path in _paths(source, stored):
            if not files.is_json(path):
                _add(stored, files.header(path), path)
            elif "weight_map" in (content := files.json_object(path)):
                for shard in files.shards(path, content):
                    _add(stored, files.header(shard), shard)
            elif config:
                raise PlanError(f"both {config} and {path} are configs; give one model")
            else:
                config = path
    try:
        return build(files.json_object(config) if config else {}, stored, dtype)
    except (LayoutError, msgspec.ValidationError) as error:
        raise PlanError(f"cannot use {config or sources[0]}: {error}") from None


def build(config: Mapping[str, Any], stored: Mapping[str, Tensor], dtype: str | None = None) -> Model:
    """Stored tensors are taken as they are. Without any, they are worked out from the config."""
    if dtype is not None and (dtype not in DTYPES or not DTYPES[dtype].is_floating_point):
        raise PlanError(
            f"{dtype!r} is not a floating-point dtype of torch, such as bfloat16 or float8_e4m3fn"
        )
    general = configs.general(config)
    model = Model(dict(stored), general.num_attention_heads, general.num_key_value_heads)
    if not stored:
        model.catalogue = configs.catalogue(config)
        text = general.text_config or general
        stated = general.dtype or general.torch_dtype or text.dtype or text.torch_dtype
        if not dtype and stated and stated not in DTYPES:
            raise LayoutError(f"its dtype {stated!r} is not one of torch's; correct it, or pass --dtype")
        if not dtype and (general.quantization_config or not stated):
            why = "is of a quantised checkpoint" if general.quantization_config else "states no dtype"
            model.notes.append(
                f"The config {why}. This plan is for plain {stated or 'bfloat16'}; see --dtype."
            )
        model.tensors = {
            name: Tensor(dtype or stated or "bfloat16", item.shape)
            for name, item in model.catalogue.items.items()
        }
    elif dtype:
        model.tensors = {
            name: Tensor(dtype, t.shape) if DTYPES[t.dtype].is_floating_point else t
            for name, t in stored.items()
        }
    if stored and configs.known(config):
        with contextlib.suppress(LayoutError):  # The files are enough without it.
            model.catalogue = configs.catalogue(config)
    if model.catalogue:
        first: dict[int, str] = {}
        for name, item in model.catalogue.items.items():
            if item.identity is not None and first.setdefault(item.identity, name) != name:
                model.tied[name] = first[item.identity]
    elif general.tie_word_embeddings:
        model.tied[HEAD] = EMBEDDING
    model.tied = {name: original for name, original in model.tied.items() if original in model.tensors}
    for name, original in model.tied.items():
        model.tensors[name] = model.tensors.pop(name, model.tensors[original])
    if not model.nbytes:
        raise LayoutError("its tensors have no elements")
    return model


def _add(stored: dict[str, Tensor], found: Mapping[str, tuple[str, tuple[int, ...]]], path: object) -> None:
    if twice := stored.keys() & found.keys():
        raise PlanError(
            f"{min(twice)!r} is in {path} and in an earlier file; give the files of one checkpoint"
        )
    stored.update({name: Tensor(*tensor) for name, tensor in found.items()})


def _paths(source: str, stored: dict[str, Tensor]) -> list[Path]:
    path = Path(source).expanduser()
    try:
        folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise PlanError(f"cannot read {source}: {error.strerror}") from None
    if folder:
        weights = [path / _INDEX] if (path / _INDEX).exists() else sorted(path.glob("[!.]*.safetensors"))
        if found := [*path.glob("config.json"), *weights]:
            return found
        raise PlanError(f"the folder {source} has neither a config.json nor safetensors files")
    if exists:
        return [path]
    if not _HUB_NAME.fullmatch(source) or path.suffix in (".json", ".safetensors"):
        raise PlanError(f"there is no file or folder {source}")
    return [_from_hub(source, stored)]


def _from_hub(name: str, stored: dict[str, Tensor]) -> Path:
    """Its config. Headers take a request for each file, so they are read only for an unknown architecture."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise PlanError(
            f"there is no file or folder {name}; for the hub, pip install '.[models]' in rl-bridge's clone"
        ) from None
    try:
        config = Path(hub.hf_hub_download(name, "config.json"))
        if not configs.known(files.json_object(config)):
            for file in hub.get_safetensors_metadata(name).files_metadata.values():
                described = {key: files.Described(t.dtype, tuple(t.shape)) for key, t in file.tensors.items()}
                _add(stored, files.in_torch(described, name), name)
    except Exception as error:  # The hub and its HTTP client each have errors of their own.
        raise PlanError(
            f"there is no file or folder {name}, and the hub did not supply it: {error}"
        ) from None
    return config
