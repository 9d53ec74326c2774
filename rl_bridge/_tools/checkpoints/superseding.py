"""Sets aside the older checkpoint in a folder, which some loaders would prefer to the new file or mix into it."""

import contextlib
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path

from resilience._layout import Entry

from .files import INDEX, SINGLE, header, weight_map
from .writing import nbytes, replacing

_CHECKPOINTS = ("model-*-of-*.safetensors", "consolidated*.safetensors*", "pytorch_model*.bin*")
_OLD = ".old"


def supersede(folder: Path, entries: Sequence[Entry]) -> list[Path]:
    """Once `model.safetensors` is written: point the index at it, rename the old files, and return their new paths."""
    index, names, kept = folder / INDEX, {entry.name for entry in entries}, []
    old = {path for pattern in _CHECKPOINTS for path in folder.glob(pattern) if _OLD not in path.suffixes}
    old |= {path for path in folder.glob("*.safetensors") if not names.isdisjoint(_tensors(path))}
    # The index stays, since it is what keeps a loader from the folder's other safetensors files.
    if index.is_file():
        listed = _listed(index)
        old |= {path for path in folder.iterdir() if path in listed}
        if listed != {folder / SINGLE}:
            kept.append(_unused(index))
            kept[0].write_bytes(index.read_bytes())
        metadata = {"total_size": sum(map(nbytes, entries))}
        with replacing(index) as fd, open(fd, "w", closefd=False) as file:
            json.dump(
                {"metadata": metadata, "weight_map": dict.fromkeys(sorted(names), SINGLE)}, file, indent=2
            )
    return kept + [path.rename(_unused(path)) for path in sorted(old - {folder / SINGLE})]


def _tensors(path: Path) -> set[str]:
    with contextlib.suppress(ValueError, OSError):  # no loader gets weights from a damaged file
        return set(header(path))
    return set()


def _listed(index: Path) -> set[Path]:
    with contextlib.suppress(ValueError):
        return set(weight_map(index).values())
    return set()


def _unused(path: Path) -> Path:
    suffixes = itertools.chain([_OLD], (f"{_OLD}.{number}" for number in itertools.count(2)))
    return next(new for suffix in suffixes if not os.path.lexists(new := path.with_name(path.name + suffix)))
