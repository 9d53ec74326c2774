"""Finding a checkpoint's files, and opening them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from .files import INDEX, is_json, json_object, weight_map, weights_in

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")


class Checkpoint:
    """Every file is opened and checked here, so nothing is published from one that is damaged."""

    def __init__(self, source: str) -> None:
        path = _locate(source)
        self._folder = path.parent
        if is_json(path):
            self._files = _open_listed(path)
        else:
            file = _open(path)
            self._files = dict.fromkeys(file.keys(), file)
        if not self._files:
            raise ValueError(f"{path} has no tensors")

    def __len__(self) -> int:
        return len(self._files)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, file.get_tensor(name)) for name, file in self._files.items())

    def tied_head(self) -> str | None:
        """The tensor that is also `lm_head.weight`, which a checkpoint with tied embeddings leaves out."""
        config = self._folder / "config.json"
        if "lm_head.weight" in self._files or not config.is_file():
            return None
        stated = json_object(config).get("tie_word_embeddings", True)
        try:
            tied = msgspec.convert(stated, bool | None, strict=False)  # "false" is not true
        except msgspec.ValidationError:
            raise ValueError(
                f"tie_word_embeddings in {config} must be true or false, not {stated!r}"
            ) from None
        return next((name for name in self._files if name.endswith(_EMBEDDINGS)), None) if tied else None


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        if source.startswith(("/", ".", "~")) or source.endswith((".safetensors", ".json")):
            raise FileNotFoundError(f"there is no file or folder {path}")
        path = _download(source)
    if not path.is_dir():
        return path
    found = weights_in(path)
    if len(found) == 1 and "-of-" not in found[0].name:
        return found[0]
    if found:
        raise FileNotFoundError(
            f"{path / INDEX} is missing, and is needed for {', '.join(f.name for f in found[:3])}"
        )
    raise FileNotFoundError(f"{path} has no safetensors file")


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", INDEX, "config.json"]))
    except Exception as error:  # the hub's errors share no base
        raise FileNotFoundError(f"{name!r} is neither a path here nor a model on the hub: {error}") from None


def _open_listed(index: Path) -> dict[str, Any]:
    listed = weight_map(index)
    files = {path: _open(path) for path in sorted(set(listed.values()))}
    contents = {path: set(file.keys()) for path, file in files.items()}
    for tensor, path in listed.items():
        if tensor not in contents[path]:
            raise ValueError(f"{path} lacks {tensor!r}, which {index.name} says that it has")
    return {tensor: files[path] for tensor, path in listed.items()}


def _open(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is cut off or is not a safetensors file: {error}") from None
