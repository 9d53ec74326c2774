"""One trainer or generator process of the benchmark."""

import pkgutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import msgspec
import torch

from .... import Shard
from ...procs import Parent
from ...ranks import take_gpu
from ..harness import rest, share_cores, sleep_until
from ..memory import Footprint, footprint, release_free_memory
from .recording import Lap, Stopwatch
from .workload import Workload

_PAGE = 4096
# Does the rank's part in moving one version. Returns when it began to block, if not from the start.
Sync: TypeAlias = Callable[[int], float | None]
Method: TypeAlias = Callable[["Rank"], AbstractContextManager[Sync]]


class Job(msgspec.Struct):
    workload: Workload
    method: str  # A reference to a `Method`.
    url: str
    options: dict[str, Any]  # The method's.
    device: str = "cpu"
    folder: str = ""  # Empty, and the same for all ranks.
    costs: bool = False  # Whether local copies are timed and memory is weighed.
    recorder: bool = False  # Whether the flight recorder writes dumps, and is timed.


class Span(msgspec.Struct):
    start: float
    end: float
    blocked: float  # The seconds of it in which the rank could not have trained or decoded.


class Rank:
    """The trainers have the first indices. What is timed begins `at` one moment on all ranks."""

    def __init__(self, parent: Parent, job: Job, index: int) -> None:
        workload, self.job, self.index = job.workload, job, index
        self.is_trainer = index < workload.trainers
        self.device = take_gpu(index) if job.device == "cuda" else torch.device(job.device)
        share_cores(max(workload.trainers, workload.generators))

        # A trainer publishes the truth. A generator keeps it aside, to compare with what arrives.
        self._truth = [tensor.to(self.device) for tensor in workload.values(index)]
        self._live = self._truth if self.is_trainer else [torch.zeros_like(t) for t in self._truth]
        self._spare = [_twin(tensor) for tensor in self._live] if job.costs else []
        self.shards = {
            entry.name: Shard(tensor, entry.shape, entry.boxes[index].offset)
            for entry, tensor in zip(workload.entries, self._live, strict=True)
        }
        method: Method = pkgutil.resolve_name(job.method)
        if job.recorder:
            self._stopwatch = Stopwatch(job.folder)
        release_free_memory()
        self._baseline = footprint()
        self._sync = parent.enter(method(self))

    def now(self) -> float:
        """The time, once the device has done what it was given."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return time.monotonic()

    def copy(self, at: float) -> float:
        """The seconds of a local copy of its shards."""
        sleep_until(at)
        start = self.now()
        torch._foreach_copy_(self._spare, self._live)
        return self.now() - start

    def change(self, version: int) -> None:
        for tensor in self._truth:
            tensor.view(torch.int16).bitwise_xor_(mask(version - 1) ^ mask(version))
        self.now()

    def sync(self, version: int, at: float = 0) -> Span:
        sleep_until(at)
        start = self.now()
        blocked_from = self._sync(version) or start
        self._synced = time.process_time()
        end = self.now()
        return Span(start, end, end - blocked_from)

    def rest(self) -> float:
        """Returns the processor time that it took after its last sync to become idle."""
        rest()
        return time.process_time() - self._synced

    def verify(self, version: int) -> None:
        for (name, shard), expected in zip(self.shards.items(), self._truth, strict=True):
            if not torch.equal(shard.tensor.view(torch.int16), expected.view(torch.int16)):
                raise ValueError(f"after version {version}, {name}{shard.box} differs from the full tensor")

    def weigh(self) -> tuple[Footprint, Footprint]:
        """Before its method was opened, and now."""
        return self._baseline, footprint()

    def lap(self) -> Lap:
        return self._stopwatch.lap()


def mask(version: int) -> int:
    """The mantissa bits that a version flips. Every value then differs from the 127 before, so none is a delta."""
    return version & 0x7F


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    """A warm tensor at the same offset in its page. At some other offsets a copy is several times slower."""
    if tensor.nbytes < _PAGE:
        return torch.zeros_like(tensor)
    memory = tensor.new_zeros(tensor.numel() + _PAGE // tensor.itemsize)
    skip = (tensor.data_ptr() - memory.data_ptr()) % _PAGE // tensor.itemsize
    return memory[skip : skip + tensor.numel()].view(tensor.shape)
