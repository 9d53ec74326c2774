"""Finds and reads a checkpoint's config, index and safetensors headers. A bad one is a ValueError."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from transport._runtime import DTYPES

_MAX_BYTES = 100_000_000  # safetensors' own limit for a header
SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class TensorSpec(msgspec.Struct):
    """A tensor without its values."""

    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)], ...]


def local(source: str) -> Path | None:
    """The file or folder that a user has named, or None for a name on the hub."""
    path = Path(source).expanduser()
    try:
        if path.exists():
            return path
    except OSError as error:
        raise ValueError(f"cannot read {source}: {error.strerror}") from None
    if not _HUB_NAME.fullmatch(source) or path.suffix in (".json", ".safetensors"):
        raise ValueError(f"there is no file or folder {source}")
    return None


def weights_in(folder: Path) -> list[Path]:
    """A folder's index or its safetensors files. transformers too takes the single file before the index."""
    for name in SINGLE, INDEX:
        if (folder / name).is_file():
            return [folder / name]
    return sorted(folder.glob("[!.]*.safetensors.index.json")) or sorted(folder.glob("[!.]*.safetensors"))


def is_json(path: Path) -> bool:
    """By content where the name does not tell, as in the hub's cache."""
    if path.suffix.lower() in (".json", ".safetensors"):
        return path.suffix.lower() == ".json"
    # In safetensors these bytes are a length, which may begin with a brace but ends in zeros.
    start = _read(path, 0, 8)
    return start.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"{") and not start.endswith(bytes(4))


def json_object(path: Path) -> dict[str, Any]:
    data = _read(path, 0, _MAX_BYTES)
    if not data.strip():
        raise ValueError(f"{path} is cut off: it is empty")

    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if (first := content.setdefault(key, value)) is not value and first != value:
                raise ValueError(f"{path} gives {key!r} twice, as {first!r} and as {value!r}; keep one")
        return content

    try:
        # Unlike msgspec, this takes byte-order marks, UTF-16 and the Infinity that transformers writes.
        content = json.loads(data, object_pairs_hook=once)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{path} is cut off or is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is neither a config nor an index: it must hold one JSON object")
    return content


def weight_map(path: Path) -> dict[str, Path]:
    """The file of each tensor that an index names."""
    try:
        names = msgspec.convert(json_object(path).get("weight_map"), dict[str, str])
    except msgspec.ValidationError:
        raise ValueError(
            f"{path} is not a checkpoint's index: it has no weight_map from tensor to file"
        ) from None
    if not names:
        raise ValueError(f"{path} has no tensors in its weight_map")
    return {tensor: path.parent / name for tensor, name in names.items()}


def header(path: Path) -> dict[str, TensorSpec]:
    """The data after it need not be there, which the safetensors library would insist on."""
    start = _read(path, 0, 32)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer; run git lfs pull, or give config.json alone")
    size = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or size > _MAX_BYTES:
        raise ValueError(f"{path} is neither a safetensors file nor a config.json, or it is cut off")
    if len(data := _read(path, 8, size)) < size:
        raise ValueError(f"{path} is cut off: it has {len(data)} of its header's {size} bytes")
    try:
        content = msgspec.json.decode(data, type=dict[str, Any])
        content.pop("__metadata__", None)
        described = msgspec.convert(content, dict[str, TensorSpec])
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise ValueError(f"the header of {path} is malformed: {error}") from None
    if not described:
        raise ValueError(f"{path} holds no tensors")
    return in_torch(described, path)


def in_torch(described: Mapping[str, TensorSpec], origin: object) -> dict[str, TensorSpec]:
    for name, tensor in described.items():
        if SAFETENSORS_DTYPES.get(tensor.dtype) not in DTYPES:
            raise ValueError(
                f"{name!r} in {origin} has the dtype {tensor.dtype}, which has no equal in torch"
            )
    return {name: TensorSpec(SAFETENSORS_DTYPES[t.dtype], t.shape) for name, t in described.items()}


def _read(path: Path, start: int, count: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        with path.open("rb") as file:
            file.seek(start)
            return file.read(count)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
