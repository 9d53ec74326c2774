"""One trainer or generator process of the benchmark. It carries out the parent's orders."""

import pkgutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, TypeAlias

import msgspec
import torch

from .... import Shard
from ...procs import Parent
from ..memory import footprint, release_free_memory
from ..report import cores
from .recording import Stopwatch
from .workload import Workload

_PAGE = 4096
_IDLE, _LONGEST_REST = 0.04, 30  # seconds


class Job(msgspec.Struct):
    workload: Workload
    method: str  # "module:function" of a `Method`
    device: str
    folder: str  # Empty, and the same for all ranks.
    options: dict[str, str]
    costs: bool  # Whether local copies are timed and memory is weighed.
    recorder: bool  # Whether the flight recorder writes dumps, and is timed.


class Order(msgspec.Struct):
    action: Literal["change", "copy", "sync", "rest", "verify", "weigh", "tally", "stop"]
    version: int = 0
    at: float = 0  # When to begin, on the monotonic clock, which all processes share.


class Span(msgspec.Struct):
    start: float
    end: float
    blocked: float  # The seconds of it in which the rank could not have trained or decoded.


@dataclass(frozen=True)
class Rank:
    job: Job
    index: int  # The trainers come first.
    device: torch.device
    shards: dict[str, Shard]

    @property
    def is_trainer(self) -> bool:
        return self.index < self.job.workload.trainers

    def now(self) -> float:
        """The time, once the device has done what it was given."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return time.monotonic()


# Does the rank's part in moving one version. Returns when it began to block, if not from the start.
Sync: TypeAlias = Callable[[int], float | None]
Method: TypeAlias = Callable[[Rank], AbstractContextManager[Sync]]


def serve(parent: Parent, job: Job, index: int) -> None:
    workload, device = job.workload, torch.device(job.device)
    torch.set_num_threads(max(1, cores() // max(workload.trainers, workload.generators)))
    if device.type == "cuda":
        device = torch.device("cuda", index % torch.cuda.device_count())
        torch.cuda.set_device(device)

    # A trainer publishes `truth`. A generator keeps it aside, to compare with what arrives.
    truth = [tensor.to(device) for tensor in workload.values(index)]
    live = truth if index < workload.trainers else [torch.zeros_like(tensor) for tensor in truth]
    spare = [_twin(tensor) for tensor in live] if job.costs else []
    shards = {
        entry.name: Shard(tensor, entry.shape, entry.boxes[index].offset)
        for entry, tensor in zip(workload.entries, live, strict=True)
    }
    rank = Rank(job, index, device, shards)
    method: Method = pkgutil.resolve_name(job.method)
    stopwatch = Stopwatch(job.folder) if job.recorder else None
    release_free_memory()
    parent.send(footprint())

    with method(rank) as sync:
        parent.send(None)
        synced = time.process_time()
        while (order := parent.recv(Order)).action != "stop":
            time.sleep(max(0, order.at - time.monotonic()))
            start = blocked_from = rank.now()
            match order.action:
                case "change":
                    _change(truth, order.version)
                case "copy":
                    torch._foreach_copy_(spare, live)
                case "sync":
                    blocked_from = sync(order.version) or start
                    synced = time.process_time()
                case "rest":
                    rest()
                    parent.send(time.process_time() - synced)
                    continue
                case "verify":
                    _verify(shards, truth, order.version)
                case "weigh":
                    parent.send(footprint())
                    continue
                case "tally":
                    parent.send(stopwatch and stopwatch.lap())
                    continue
            end = rank.now()
            parent.send(Span(start, end, end - blocked_from))


def rest() -> None:
    """Wait until this process is idle. Work left over from one sync would slow whatever is timed next."""
    deadline = time.monotonic() + _LONGEST_REST
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE)
        if time.process_time() - before < _IDLE / 10:
            return


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    """A warm tensor at the same offset in its page. At some other offsets a copy is several times slower."""
    if tensor.nbytes < _PAGE:
        return torch.zeros_like(tensor)
    memory = tensor.new_zeros(tensor.numel() + _PAGE // tensor.itemsize)
    skip = (tensor.data_ptr() - memory.data_ptr()) % _PAGE // tensor.itemsize
    return memory[skip : skip + tensor.numel()].view(tensor.shape)


def _change(tensors: list[torch.Tensor], version: int) -> None:
    """Flips mantissa bits, so that every value differs from what it was in the 127 versions before."""
    for tensor in tensors:
        tensor.view(torch.int16).bitwise_xor_((version ^ (version - 1)) & 0x7F)


def _verify(shards: dict[str, Shard], truth: list[torch.Tensor], version: int) -> None:
    for (name, shard), expected in zip(shards.items(), truth, strict=True):
        if not torch.equal(shard.tensor.view(torch.int16), expected.view(torch.int16)):
            raise ValueError(f"after version {version}, {name}{shard.box} differs from the full tensor")
