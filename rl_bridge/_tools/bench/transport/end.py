"""One of the two processes of a measurement. It does what the parent orders, and says when."""

import pkgutil
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Literal

import anyio
import msgspec
import numpy as np
import torch
import xxhash

from ...procs import Parent

Tensors = list[torch.Tensor]
Move = Callable[[], Awaitable[object]]  # This end's part in one message.
Prepare = Callable[[Tensors], Move]  # Untimed: whatever a method can do once for buffers that are reused.
Method = Callable[["End"], AbstractAsyncContextManager[Prepare]]
_GAP = 64  # Between tensors, as an allocator leaves it, so that nobody can merge them into one range.


class Absent(Exception):
    """A method cannot run here, for this reason."""


class Load(msgspec.Struct, frozen=True):
    """A message of `count` tensors of `size` bytes."""

    count: int
    size: int

    @property
    def nbytes(self) -> int:
        return self.count * self.size

    @property
    def extent(self) -> int:
        return self.count * (self.size + _GAP)

    def rows(self, memory: torch.Tensor) -> torch.Tensor:
        return memory[: self.extent].view(self.count, -1)[:, : self.size]


class Job(msgspec.Struct):
    method: str
    options: dict[str, str]
    device: str
    extent: int


class Order(msgspec.Struct, tag=True):
    action: Literal["prepare", "change", "move", "digest", "idle", "stop"]
    load: Load | None = None
    messages: int = 1
    at: float = 0.0  # On the clock that all processes share: when to start, or to stop idling.


class Span(msgspec.Struct):
    start: float  # 0 on the end that does not lead.
    end: float


class Swap(msgspec.Struct, tag=True):
    data: bytes


class Opened(msgspec.Struct, tag=True):
    absent: str | None


class End:
    def __init__(self, parent: Parent, job: Job, sending: bool) -> None:
        self.sending, self.options, self.device = sending, job.options, torch.device(job.device)
        self._parent = parent
        if self.device.type == "cuda":
            apart = "two_gpus" in job.options and torch.cuda.device_count() > 1
            self.device = torch.device("cuda", 1 if apart and not sending else 0)
            torch.cuda.set_device(self.device)
        # Ordinary memory from torch, as a user's tensors have. Every message is a part of it.
        self.memory = torch.zeros(job.extent, dtype=torch.uint8, device=self.device)
        self.source = self.memory if sending else None
        """The memory that is read, which changes before every round."""
        self.leads = sending
        """Whether this end starts a transfer, which the other is waiting for by then."""

    def swap(self, data: bytes = b"") -> bytes:
        """Exchange bytes with the other end, while a method opens."""
        self._parent.send(Swap(data))
        return self._parent.recv(bytes)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def serve(parent: Parent, job: Job, sending: bool) -> None:
    torch.set_num_threads(1)
    try:
        anyio.run(_serve, parent, job, End(parent, job, sending))
    except Absent as error:
        parent.send(Opened(str(error)))
        parent.recv()


async def _serve(parent: Parent, job: Job, end: End) -> None:
    method: Method = pkgutil.resolve_name(job.method)
    async with method(end) as prepare:
        parent.send(Opened(None))
        if end.source is not None:
            _fill(end.source)
        while (order := parent.recv(Order)).action != "stop":
            if order.load:
                load = order.load
            if order.action == "prepare":
                move = prepare(list(load.rows(end.memory)))
                parent.send(None)
            elif order.action == "change":
                if end.source is not None:
                    load.rows(end.source).add_(1)
                end.synchronize()
                parent.send(None)
            elif order.action == "move":
                parent.send(await _timed(end, move, order))
            elif order.action == "digest":
                rows = load.rows(end.memory).contiguous().cpu()
                parent.send(xxhash.xxh3_64_intdigest(rows.numpy().data))
            else:
                before, start = time.process_time(), time.monotonic()
                await anyio.sleep(order.at - start)
                parent.send((time.process_time() - before) / (time.monotonic() - start))


def _fill(memory: torch.Tensor) -> None:
    """Random bytes, repeated with a prime period so that a chunk in the wrong place shows."""
    noise = torch.from_numpy(np.random.default_rng(0).integers(256, size=1_000_003, dtype=np.uint8))
    noise = noise.to(memory.device)
    for part in memory.split(len(noise)):
        part.copy_(noise[: len(part)])


async def _timed(end: End, move: Move, order: Order) -> Span:
    if end.leads:
        time.sleep(max(0, order.at - time.monotonic()))
    start = time.monotonic()
    for _ in range(order.messages):
        await move()
    end.synchronize()
    return Span(start if end.leads else 0.0, time.monotonic())
