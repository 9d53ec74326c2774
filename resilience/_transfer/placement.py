"""Where snapshots and staging go, and what happens when they do not fit."""

import contextlib
import logging
import mmap
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from transport._runtime import CPU, Buffer, fault_point
from transport._runtime.cuda import streams

from .._layout import ShardLayout
from .shard_buffer import ShardBuffer

log = logging.getLogger("rl_bridge")
_SPARE = 512 << 20  # bytes of a GPU that are left for the backends' slots and for fragmentation


class _HostMemory:
    """The system grants memory that it lacks, and kills the process when the pages are touched."""

    def __init__(self) -> None:
        self._promised = 0  # to threads that are still touching their pages
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def promise(self, nbytes: int) -> Iterator[None]:
        with self._changed:
            while nbytes + self._promised > (free := free_memory(CPU) or 0):
                if not self._promised:
                    raise MemoryError(f"{max(free, 0) >> 20} MiB are free")
                self._changed.wait()
            self._promised += nbytes
        try:
            yield
        finally:
            with self._changed:
                self._promised -= nbytes
                self._changed.notify_all()


_host = _HostMemory()


@dataclass(frozen=True)
class MemoryPlace:
    """Where snapshots or staging are."""

    device: torch.device
    pinned: bool

    @classmethod
    def beside(
        cls, home: torch.device, nbytes: int, chosen: torch.device | None = None, peak: int = 0
    ) -> "MemoryPlace":
        """The weights' own device, unless it is a GPU without that much room beyond this process's peak.

        The caller's `chosen` device always wins. `peak` is what the process is expected to reach at least.
        """
        index = streams.gpu(home)
        if chosen is None and index is not None and streams.room(index, peak) < nbytes + _SPARE:
            log.info("%s has no room for %d MiB more, so pinned host memory is used", home, nbytes >> 20)
            return cls(CPU, pinned=True)
        device = chosen or home
        return cls(device, pinned=device.type == "cpu" and home.type == "cuda")

    def staging(self, nbytes: int, total: int) -> Buffer:
        """One route's part of the `total` that this rank stages. Raises MemoryError."""
        fault_point("staging.allocating")
        with self._fitting(nbytes, f"staging needs {total / 2**20:.0f} MiB", "staging"):
            buffer = Buffer(nbytes, self.device, pinned=self.pinned)
            if self.device.type == "cpu":
                buffer.tensor.numpy()[:: mmap.PAGESIZE] = 0
            return buffer

    def snapshot(self, layout: ShardLayout) -> ShardBuffer:
        """Raises MemoryError."""
        with self._fitting(layout.nbytes, f"a snapshot needs {layout.nbytes / 2**20:.0f} MiB", "snapshot"):
            return ShardBuffer.allocate(layout, self.device, pinned=self.pinned)

    @contextlib.contextmanager
    def _fitting(self, nbytes: int, need: str, option: str) -> Iterator[None]:
        on_host = self.device.type == "cpu"
        try:
            with _host.promise(nbytes) if on_host else contextlib.nullcontext():
                yield
        except (MemoryError, RuntimeError, OSError) as error:
            elsewhere = "" if on_host else f'{option}_device="cpu" or '
            raise MemoryError(
                f"{need} on {self.device}, and that does not fit ({error}); "
                f"free some memory, use more ranks, or pass {elsewhere}{option}=False"
            ) from error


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
