"""Finding a checkpoint's files, and opening them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from .files import INDEX, is_json, json_object, local, weight_map, weights_in

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")


class Checkpoint:
    """Every file is checked here, and mapped: a tensor takes memory only for the parts that are read.

    From the hub, the files that match `also` are downloaded too.
    """

    def __init__(self, source: str, also: Sequence[str] = ()) -> None:
        path = local(source) or _download(source, also)
        path = _weights(path) if path.is_dir() else path
        self.folder = path.parent
        self.tensors = _open_listed(path) if is_json(path) else _open(path)
        if not self.tensors:
            raise ValueError(f"{path} has no tensors")

    def tied_head(self) -> str | None:
        """The tensor that is also `lm_head.weight`, which a checkpoint with tied embeddings leaves out."""
        config = self.folder / "config.json"
        if "lm_head.weight" in self.tensors or not config.is_file():
            return None
        stated = json_object(config).get("tie_word_embeddings", True)
        try:
            tied = msgspec.convert(stated, bool | None, strict=False)  # "false" is not true
        except msgspec.ValidationError:
            raise ValueError(
                f"tie_word_embeddings in {config} must be true or false, not {stated!r}"
            ) from None
        return next((name for name in self.tensors if name.endswith(_EMBEDDINGS)), None) if tied else None


def config_of(model: str) -> Any:
    """transformers' config of a folder or a hub name, so that a model can be refused before its download."""
    from transformers import AutoConfig

    if (path := local(model)) and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{path} has no config.json")
    return AutoConfig.from_pretrained(path or model, trust_remote_code=False)


def _weights(folder: Path) -> Path:
    if not (found := weights_in(folder)):
        raise FileNotFoundError(f"{folder} has no safetensors file")
    if len(found) > 1 or "-of-" in found[0].name:
        needing = ", ".join(file.name for file in found[:3])
        raise FileNotFoundError(f"{folder / INDEX} is missing, and is needed for {needing}")
    return found[0]


def _download(name: str, also: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    wanted, nested = ["model*.safetensors", INDEX, "config.json", *also], [f"*/{pattern}" for pattern in also]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=nested))
    except Exception as error:  # the hub's errors share no base
        raise FileNotFoundError(f"{name!r} is neither a path here nor a model on the hub: {error}") from None


def _open_listed(index: Path) -> dict[str, torch.Tensor]:
    listed = weight_map(index)
    files = {path: _open(path) for path in sorted(set(listed.values()))}
    for tensor, path in listed.items():
        if tensor not in files[path]:
            raise ValueError(f"{path} lacks {tensor!r}, which {index.name} says that it has")
    return {tensor: files[path][tensor] for tensor, path in listed.items()}


def _open(path: Path) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is cut off or is not a safetensors file: {error}") from None
