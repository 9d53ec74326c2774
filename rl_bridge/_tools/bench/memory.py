"""How much memory processes hold, with each shared page counted once."""

import contextlib
import ctypes
import gc
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch


class Footprint(msgspec.Struct):
    private: int
    shared: dict[str, int]  # Bytes by device and inode, which every process sees alike.


def release_free_memory() -> None:
    """Call before a baseline: later allocations could otherwise hide in what the allocators have kept."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def footprint() -> Footprint:
    """This process's anonymous pages, what torch has reserved on its GPU, and its shared memory."""
    private = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
    shared: Counter[str] = Counter()
    key = None
    for line in Path("/proc/self/smaps").read_text(errors="replace").splitlines():
        first, _, rest = line.partition(" ")
        if not first.endswith(":"):
            permissions, _, device, inode, *path = rest.split()
            is_shared = permissions.endswith("s") or (path and path[0].startswith("/memfd:"))
            key = f"{device} {inode}" if is_shared else None
        elif first == "Anonymous:":
            private += int(rest.split()[0]) * 1024
        elif first == "Rss:" and key:
            shared[key] += int(rest.split()[0]) * 1024
    # A memfd also keeps the pages that nobody maps.
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith("/memfd:"):
                file = link.stat()
                device = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}"
                shared[f"{device} {file.st_ino}"] = file.st_blocks * 512
    return Footprint(private, dict(shared))


def charges(footprints: Sequence[Footprint]) -> list[int]:
    """Bytes per process. Shared memory goes to the first that has it, so list those that make it first."""
    totals, seen = [], set[str]()
    for own in footprints:
        made = own.shared.keys() - seen
        totals.append(own.private + sum(max(f.shared.get(key, 0) for f in footprints) for key in made))
        seen |= made
    return totals
