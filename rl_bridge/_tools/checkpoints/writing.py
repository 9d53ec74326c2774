"""A safetensors file that is filled in place, so that a model larger than memory can be written."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from resilience._layout import Entry
from transport._runtime import DTYPES, typed

from .files import SAFETENSORS_DTYPES

_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}


def nbytes(entry: Entry) -> int:
    return math.prod(entry.shape) * entry.itemsize


@contextlib.contextmanager
def new_checkpoint(path: Path, entries: Sequence[Entry]) -> Iterator[dict[str, torch.Tensor]]:
    """Tensors over a file that has no name until the block ends cleanly, and then replaces `path` at once."""
    entries = sorted(entries, key=lambda entry: (-entry.itemsize, entry.name))  # keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = [], 0
    for entry in entries:
        if entry.dtype not in _CODES:
            raise ValueError(f"safetensors cannot hold {entry.name!r}, whose dtype is {entry.dtype}")
        starts.append(end)
        end += nbytes(entry)
        header[entry.name] = {
            "dtype": _CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": (starts[-1], end),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    prefix = len(text).to_bytes(8, "little") + text
    with replacing(path) as fd:
        try:
            os.posix_fallocate(fd, 0, len(prefix) + end)  # a full disk must not show up as SIGBUS later
        except OSError as error:
            raise OSError(
                error.errno, f"cannot make room for {end} bytes in {path.parent}: {error.strerror}"
            ) from None
        os.pwrite(fd, prefix, 0)
        data = torch.from_file(f"/proc/self/fd/{fd}", shared=True, size=len(prefix) + end, dtype=torch.uint8)
        yield {
            entry.name: typed(data, len(prefix) + start, DTYPES[entry.dtype], entry.shape)
            for entry, start in zip(entries, starts, strict=True)
        }


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[int]:
    """A descriptor of a new file, which takes the place of `path` if the block ends cleanly."""
    temporary = f".{path.name}.{os.getpid()}.partial"
    with contextlib.ExitStack() as stack:
        folder = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        stack.callback((path.parent / temporary).unlink, missing_ok=True)
        try:  # a process that is killed then leaves nothing behind
            fd, unnamed = os.open(path.parent, os.O_RDWR | os.O_TMPFILE, 0o666), True
        except OSError:
            fd, unnamed = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666, dir_fd=folder), False
        stack.callback(os.close, fd)
        yield fd
        os.fsync(fd)
        if unnamed:
            os.link(f"/proc/self/fd/{fd}", temporary, dst_dir_fd=folder)
        os.replace(temporary, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        os.fsync(folder)
