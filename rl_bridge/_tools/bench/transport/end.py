"""One of the two processes of a measurement. A method opens on it, and then moves messages."""

import inspect
import pkgutil
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

import anyio
import msgspec
import numpy as np
import torch
import xxhash

from transport import BackendUnavailable

from ...procs import Parent
from ...ranks import take_gpu
from ..harness import sleep_until

Tensors = list[torch.Tensor]
Move = Callable[[], Awaitable[object]]  # This end's part in one message.
Prepare = Callable[[Tensors], Move]  # Untimed: whatever a method can do once for buffers that are reused.
Method = Callable[["End"], AbstractAsyncContextManager[Prepare]]
_GAP = 64  # Between tensors, as an allocator leaves it, so that nobody can merge them into one range.


class Absent(Exception):
    """A method cannot run here: it has raised a `BackendUnavailable` with this text."""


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


class Span(msgspec.Struct):
    start: float  # 0 on the end that does not lead.
    end: float


class Setup(msgspec.Struct):
    """What both ends are told."""

    method: str  # A reference to a `Method`.
    options: dict[str, str]
    device: str
    extent: int
    meeting: str  # for a process group


class End:
    """What a method is given. The parent calls the rest, from `prepare` on."""

    def __init__(self, parent: Parent, setup: Setup, sending: bool) -> None:
        self._parent, self.setup, self.sending, self.rank = parent, setup, sending, 0 if sending else 1
        gpu = self.rank if "two_gpus" in setup.options else 0
        self.device = take_gpu(gpu) if setup.device == "cuda" else torch.device(setup.device)
        # Ordinary memory from torch, as a user's tensors have. Every message is a part of it.
        self.memory = torch.zeros(setup.extent, dtype=torch.uint8, device=self.device)
        self.source = self.memory if sending else None
        """The memory that is read, which changes before every round."""
        self.leads = sending
        """Whether this end starts a transfer, which the other is waiting for by then."""

    def swap(self, data: bytes = b"") -> bytes:
        """Exchange bytes with the other end, while a method opens."""
        self._parent.send(data)
        return bytes(self._parent.recv())

    def prepare(self, load: Load) -> None:
        self._load, self._move = load, self._prepare(list(load.rows(self.memory)))

    def change(self) -> None:
        if self.source is not None:
            self._load.rows(self.source).add_(1)
        self._synchronize()

    async def move(self, messages: int, at: float) -> Span:
        if self.leads:
            sleep_until(at)
        start, move = time.monotonic(), self._move
        for _ in range(messages):
            await move()
        self._synchronize()
        return Span(start if self.leads else 0.0, time.monotonic())

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self._load.rows(self.memory).contiguous().cpu().numpy().data)

    async def idle(self, until: float) -> float:
        """The share of a core that it takes meanwhile."""
        before, start = time.process_time(), time.monotonic()
        await anyio.sleep(until - start)
        return (time.process_time() - before) / (time.monotonic() - start)

    async def _serve(self, method: Method) -> None:
        async with method(self) as self._prepare:
            if self.source is not None:
                _fill(self.source)
            for call in self._parent.calls(self):
                result = call()
                self._parent.send(await result if inspect.isawaitable(result) else result)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def serve(parent: Parent, setup: Setup, sending: bool) -> None:
    torch.set_num_threads(1)
    try:
        anyio.run(End(parent, setup, sending)._serve, pkgutil.resolve_name(setup.method))
    except BackendUnavailable as error:
        raise Absent(str(error)) from None


def _fill(memory: torch.Tensor) -> None:
    """Random bytes, repeated with a prime period so that a chunk in the wrong place shows."""
    noise = torch.from_numpy(np.random.default_rng(0).integers(256, size=1_000_003, dtype=np.uint8))
    noise = noise.to(memory.device)
    for part in memory.split(len(noise)):
        part.copy_(noise[: len(part)])
