"""The processes of the benchmark. Times are on the monotonic clock, which they all share."""

import contextlib
import time
from collections.abc import Mapping
from typing import Literal

import msgspec
import torch
from torch._C._distributed_c10d import FileStore

from .... import GroupView, Shard, blocking, models
from ...procs import Parent
from ..report import cores
from ..sync.workload import Workload
from .checkpoint import DTYPE, Checkpoint, mask

_TIMEOUT = 240
_IDLE = 0.05  # seconds


class Order(msgspec.Struct):
    action: Literal["change", "publish", "enter", "sync", "fetch", "verify", "leave"]
    version: int = 0
    group: str = ""
    world_size: int = 0


class Seat(msgspec.Struct):
    url: str
    backend: str
    rank: int
    world_size: int
    decodes: bool = False  # Without it, the rank has only its shards, and no model or process group.
    lease: float = 60  # Only a closed connection tells of a death, and a frozen rank stays a member.


class Timing(msgspec.Struct):
    allocating: float  # When the weights function was last called.
    applied: float
    served: float
    token: int | None
    bytes_fetched: int  # Since the timing before.


def train(parent: Parent, seat: Seat, workload: Workload) -> None:
    _share_cores(seat.world_size)
    shards = {
        entry.name: Shard(tensor, entry.shape, entry.boxes[seat.rank].offset)
        for entry, tensor in zip(workload.entries, workload.values(seat.rank), strict=True)
    }
    with blocking.Publisher(
        seat.url, rank=seat.rank, world_size=seat.world_size, backend=seat.backend, lease=seat.lease
    ) as publisher:
        version = 0
        while True:
            order, started = parent.recv(Order), time.monotonic()
            if order.action == "change":
                for shard in shards.values():
                    shard.tensor.view(torch.int16).bitwise_xor_(mask(version) ^ mask(order.version))
                version = order.version
                _rest()
            else:
                publisher.publish(shards, version=version)
            parent.send(started)


class _Elastic:
    def __init__(self, seat: Seat, checkpoint: Checkpoint) -> None:
        self._seat, self._checkpoint, self._config = seat, checkpoint, checkpoint.config()
        self._stack = contextlib.ExitStack()
        self._group: models.Collectives | None = None
        self._allocating, self._fetched = 0.0, 0

    def obey(self, order: Order) -> Timing | None:
        seat = self._seat
        match order.action:
            case "enter":
                self._fetched = 0
                self._subscriber = self._stack.enter_context(
                    blocking.Subscriber(
                        seat.url,
                        self._allocate,
                        group=order.group,
                        rank=seat.rank,
                        world_size=seat.world_size,
                        backend=seat.backend,
                        lease=seat.lease,
                        linger=0,
                    )
                )
            case "sync":
                return self._sync(order)
            case "fetch":
                self._staged = self._subscriber.fetch(order.version, timeout=_TIMEOUT)
            case "verify":
                self._checkpoint.verify(self._subscriber.weights, order.version)
                _rest()
            case "leave":
                self._stack.close()
                del self._subscriber
                _rest()
        return None

    def _allocate(self, view: GroupView) -> Mapping[str, Shard]:
        self._allocating = time.monotonic()
        if not self._seat.decodes:
            return models.layout(self._config, view.rank, view.world_size).allocate(DTYPE)
        if self._group:
            self._group.abort()
        self._group = models.Collectives(view.store, view.rank, view.world_size)
        return models.Generator(self._config, self._group, dtype=DTYPE)

    def _sync(self, order: Order) -> Timing:
        subscriber = self._subscriber
        while (subscriber.version, subscriber.world_size) != (order.version, order.world_size):
            subscriber.sync(timeout=_TIMEOUT)
        applied = time.monotonic()
        token = _first_token(subscriber.weights) if self._seat.decodes else None
        before, self._fetched = self._fetched, subscriber.statistics().bytes_fetched
        return Timing(self._allocating, applied, time.monotonic(), token, self._fetched - before)


def generate(parent: Parent, seat: Seat, checkpoint: Checkpoint) -> None:
    _share_cores(seat.world_size)
    rank = _Elastic(seat, checkpoint)
    parent.send(None)
    while True:
        parent.send(rank.obey(parent.recv(Order)))


def relaunch(parent: Parent, rank: int, world_size: int, checkpoint: Checkpoint, meeting: str) -> None:
    """The peer: no coordinator and no trainer. Its process group forms while it loads."""
    _share_cores(world_size)
    started = time.monotonic()
    group = models.Collectives(FileStore(meeting, world_size), rank, world_size)
    generator = models.Generator(checkpoint.config(), group, dtype=DTYPE)
    checkpoint.load(generator)
    loaded, token = time.monotonic(), _first_token(generator)
    parent.send(Timing(started, loaded, time.monotonic(), token, 0))
    parent.recv()  # Until the others have theirs.


def _first_token(generator: models.Generator) -> int:
    return generator.generate([[1]], 1, temperature=0)[0][0]


def _share_cores(ranks: int) -> None:
    torch.set_num_threads(max(1, cores() // ranks))


def _rest() -> None:
    """Until this process is idle, or for ten seconds. What one round leaves would slow the next."""
    for _ in range(int(10 / _IDLE)):
        before = time.process_time()
        time.sleep(_IDLE)
        if time.process_time() - before < _IDLE / 10:
            return
