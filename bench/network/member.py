"""One process on one host. It syncs with rl-bridge or with a peer."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import msgspec
import torch
import torch.distributed as dist

from bench import hosts, peaks
from rl_bridge import Shard, blocking
from rl_bridge._tools.bench.harness import rest
from rl_bridge._tools.bench.memory import footprint, release_free_memory
from rl_bridge._tools.bench.sync.workload import DTYPE, Workload
from rl_bridge._tools.procs import Parent

from . import truth

TIMEOUT = 120
_PORT = 7000  # Every run has network namespaces of its own.

Sync: TypeAlias = Callable[[int], None]


class Method(msgspec.Struct):
    name: Literal["rl-bridge", "gloo", "socket"] = "rl-bridge"
    publisher: dict[str, Any] = {}
    subscriber: dict[str, Any] = {}
    bucket_bytes: int | None = None  # Gloo's. Without it, the model is one bucket.
    transposed: list[str] = []  # Matrices that the generators store column by column.


class Seat(msgspec.Struct):
    workload: Workload
    method: Method
    truth: str
    folder: str  # Empty, and the same for all.
    host: str  # for `hosts.enter`
    ip: str
    meeting: str  # The coordinator's URL, or for a peer the trainer's address.
    index: int  # Of its boxes in the workload.
    group: int  # Generators count from 1.
    groups: int
    threads: int

    @property
    def is_trainer(self) -> bool:
        return self.index < self.workload.trainers


class Span(msgspec.Struct):
    """On the monotonic clock, which all processes share."""

    start: float
    end: float


def coordinate(parent: Parent, host: str, ip: str) -> None:
    hosts.enter(host)
    with blocking.Coordinator(f"{ip}:0") as coordinator:
        parent.send(coordinator.url)
        parent.recv()


class Member:
    def __init__(self, parent: Parent, seat: Seat) -> None:
        hosts.enter(seat.host)
        torch.set_num_threads(seat.threads)
        names = [entry.name for entry in seat.workload.entries]
        expected = list(truth.parts(truth.mapped(seat.truth, seat.workload), seat.workload, seat.index))
        if seat.method.name == "rl-bridge":
            columns = [] if seat.is_trainer else seat.method.transposed
            weights = [
                _zeros(part.shape, name in columns) for name, part in zip(names, expected, strict=True)
            ]
            method = _bridge(seat, weights)
        else:  # The peers get the weights in one buffer, so they pack and unpack nothing.
            flat = torch.zeros(sum(part.numel() for part in expected), dtype=torch.int16)
            pieces = flat.split([part.numel() for part in expected])
            weights = [piece.view(part.shape) for piece, part in zip(pieces, expected, strict=True)]
            method = (_gloo if seat.method.name == "gloo" else _socket)(seat, flat.view(torch.uint8))
        self._names, self._expected, self._weights = names, expected, weights
        self._peak = _Peak(expected)
        self._sync = parent.enter(method)

    def load(self) -> None:
        torch._foreach_copy_(self._weights, self._expected)

    def sync(self, version: int) -> Span:
        start = time.monotonic()
        self._sync(version)
        return Span(start, time.monotonic())

    def rest(self) -> None:
        rest()

    def verify(self, version: int) -> None:
        for name, have, want in zip(self._names, self._weights, self._expected, strict=True):
            if not torch.equal(have, want):
                raise ValueError(f"after version {version}, {name} is not the full tensor's")

    def weigh(self) -> int:
        return self._peak.extra()


def _zeros(shape: torch.Size, transposed: bool) -> torch.Tensor:
    zeros = torch.zeros(shape[::-1] if transposed else shape, dtype=torch.int16)
    return zeros.t() if transposed else zeros


class _Peak:
    """The most memory that this process has had, beyond what it had when this was made."""

    def __init__(self, expected: list[torch.Tensor]) -> None:
        for part in expected:  # The full tensors' pages belong in the baseline.
            part.max()
        release_free_memory()
        peaks.reset()
        self._before, self._shared = peaks.status()["VmHWM"], footprint().shared

    def extra(self) -> int:
        """Shared memory counts even if it is not mapped, and so twice if it is."""
        shared = sum(size for key, size in footprint().shared.items() if key not in self._shared)
        return peaks.status()["VmHWM"] - self._before + shared


@contextlib.contextmanager
def _bridge(seat: Seat, weights: list[torch.Tensor]) -> Iterator[Sync]:
    workload, address = seat.workload, f"{seat.ip}:0"
    shards = {
        entry.name: Shard(bits.view(DTYPE), entry.shape, entry.boxes[seat.index].offset)
        for entry, bits in zip(workload.entries, weights, strict=True)
    }

    def publish(version: int) -> None:
        publisher.publish(shards, version=version).wait(TIMEOUT)

    def fetch_and_apply(version: int) -> None:
        subscriber.sync(min_version=version, timeout=TIMEOUT)

    if seat.is_trainer:
        with blocking.Publisher(
            seat.meeting,
            rank=seat.index,
            world_size=workload.trainers,
            address=address,
            **seat.method.publisher,
        ) as publisher:
            yield publish
    else:
        with blocking.Subscriber(
            seat.meeting,
            shards,
            group=f"generator-{seat.group}",
            rank=seat.index - workload.trainers,
            world_size=workload.generators,
            address=address,
            **seat.method.subscriber,
        ) as subscriber:
            yield fetch_and_apply


@contextlib.contextmanager
def _gloo(seat: Seat, flat: torch.Tensor) -> Iterator[Sync]:
    """Every bucket is started at once, so that the levels of Gloo's tree overlap."""
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group(
        "gloo", f"file://{seat.folder}/store", rank=seat.group, world_size=1 + seat.groups
    )
    buckets = flat.split(seat.method.bucket_bytes or len(flat))

    def broadcast(version: int) -> None:
        for work in [dist.broadcast(bucket, 0, async_op=True) for bucket in buckets]:
            work.wait()

    yield broadcast


@contextlib.contextmanager
def _socket(seat: Seat, flat: torch.Tensor) -> Iterator[Sync]:
    """What the link can do: one TCP stream, with no framing, no checksum and no copy."""
    memory = flat.numpy().data

    def receive(version: int) -> None:
        if connection.recv_into(memory, 0, socket.MSG_WAITALL) != len(memory):
            raise ConnectionError("the trainer's stream ended early")

    if seat.is_trainer:
        with socket.create_server((seat.ip, _PORT)) as listener, listener.accept()[0] as connection:
            yield lambda version: connection.sendall(memory)
        return
    deadline = time.monotonic() + TIMEOUT
    while (connection := socket.socket()).connect_ex((seat.meeting, _PORT)):
        connection.close()
        if time.monotonic() > deadline:
            raise TimeoutError("the trainer does not listen")
        time.sleep(0.05)
    with connection:
        yield receive
