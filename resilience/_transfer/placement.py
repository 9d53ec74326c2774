"""Where snapshots and staging go, and what happens when they do not fit."""

import contextlib
import mmap
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from transport._runtime import Buffer

_allocating = threading.Lock()


@dataclass(frozen=True)
class Place:
    """Where staging memory is."""

    device: torch.device
    pinned: bool

    def allocate(self, nbytes: int, total: int) -> Buffer:
        """One route's part of the `total` that this rank stages. Raises MemoryError."""
        try:
            with _allocating:
                # The system grants memory that it lacks, and kills the process when the pages are touched.
                if self.device.type == "cpu" and nbytes > (free := free_memory(self.device) or nbytes):
                    raise MemoryError(f"{free >> 20} MiB are free")
                buffer = Buffer(nbytes, self.device, pinned=self.pinned)
                if self.device.type == "cpu":
                    buffer.tensor.numpy()[:: mmap.PAGESIZE] = 0  # so that the next check counts them
        except (MemoryError, RuntimeError, OSError) as error:
            elsewhere = "" if self.device.type == "cpu" else 'staging_device="cpu" or '
            raise MemoryError(
                f"staging needs {total / 2**20:.0f} MiB on {self.device}, and that does not fit ({error}); "
                f"free some memory, use more generator ranks, or pass {elsewhere}staging=False"
            ) from error
        return buffer


def free_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    if device.type != "cpu":
        return None
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # no container, or one without a limit
        group = Path("/sys/fs/cgroup")
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(stat["anon"]) - int(stat["shmem"]))
    return free
