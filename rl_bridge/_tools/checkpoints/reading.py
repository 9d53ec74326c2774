"""Finding a checkpoint's files, and opening them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from ..plan.files import is_json, json_object
from .writing import INDEX, SINGLE

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")


class Checkpoint:
    """Every file is opened and checked here, so nothing is published from one that is damaged."""

    def __init__(self, source: str) -> None:
        path = _locate(source)
        self._folder = path.parent
        self._files: dict[str, Any] = {}
        indexed = is_json(path)
        listed = json_object(path).get("weight_map") if indexed else None
        if not indexed:
            file = _open(path)
            self._files = dict.fromkeys(file.keys(), file)
        elif not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
            raise ValueError(f"{path} is not a checkpoint's index: it has no weight_map from tensor to file")
        else:
            files = {name: _open(self._folder / name) for name in sorted(set(listed.values()))}
            contents = {name: set(file.keys()) for name, file in files.items()}
            for tensor, name in listed.items():
                if tensor not in contents[name]:
                    raise ValueError(
                        f"{self._folder / name} lacks {tensor!r}, which {path.name} says that it has"
                    )
                self._files[tensor] = files[name]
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
    for name in SINGLE, INDEX:  # in the order in which transformers looks
        if (path / name).is_file():
            return path / name
    found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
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


def _open(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is cut off or is not a safetensors file: {error}") from None
