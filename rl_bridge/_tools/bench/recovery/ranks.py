"""The generator processes of the benchmark. Times are on the monotonic clock, which they all share."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import msgspec
from torch._C._distributed_c10d import FileStore

from .... import GroupView, Shard, blocking, models
from ...procs import Parent
from ..harness import rest, share_cores
from ..sync.ours import TIMEOUT
from ..sync.workload import DTYPE
from .checkpoint import Checkpoint


class Seat(msgspec.Struct):
    url: str
    options: dict[str, Any]  # The subscriber's.
    rank: int
    world_size: int
    decodes: bool  # Without it, the rank has only its shards, and no model or process group.


class Timing(msgspec.Struct):
    allocating: float  # When the weights function was last called.
    applied: float
    served: float
    token: int | None
    bytes_fetched: int  # Since the timing before.


class Elastic:
    """A rank that takes its new shards in place when its group changes."""

    def __init__(self, parent: Parent, seat: Seat, checkpoint: Checkpoint) -> None:
        share_cores(seat.world_size)
        self._seat, self._checkpoint, self._config = seat, checkpoint, checkpoint.config()
        self._stack = contextlib.ExitStack()
        self._group: models.Collectives | None = None

    def join(self, group: str) -> None:
        seat, self._fetched = self._seat, 0
        options: dict[str, Any] = {
            "group": group,
            "rank": seat.rank,
            "world_size": seat.world_size,
            "linger": 0,
        } | seat.options
        self._subscriber = self._stack.enter_context(blocking.Subscriber(seat.url, self._allocate, **options))

    def sync(self, version: int, world_size: int) -> Timing:
        subscriber = self._subscriber
        while (subscriber.version, subscriber.world_size) != (version, world_size):
            subscriber.sync(timeout=TIMEOUT)
        applied = time.monotonic()
        token = _first_token(subscriber.weights) if self._seat.decodes else None
        before, self._fetched = self._fetched, subscriber.statistics().bytes_fetched
        return Timing(self._allocating, applied, time.monotonic(), token, self._fetched - before)

    def fetch(self, version: int) -> None:
        self._staged = self._subscriber.fetch(version, timeout=TIMEOUT)

    def verify(self, version: int) -> None:
        self._checkpoint.verify(self._subscriber.weights, version)
        rest()

    def leave(self) -> None:
        self._stack.close()
        del self._subscriber
        rest()

    def _allocate(self, view: GroupView) -> Mapping[str, Shard]:
        self._allocating = time.monotonic()
        if not self._seat.decodes:
            return models.layout(self._config, view.rank, view.world_size).allocate(DTYPE)
        if self._group:
            self._group.abort()
        self._group = models.Collectives(view.store, view.rank, view.world_size)
        return models.Generator(self._config, self._group, dtype=DTYPE)


def relaunch(parent: Parent, rank: int, world_size: int, checkpoint: Checkpoint, meeting: str) -> None:
    """The peer: no coordinator and no trainer. Its process group forms while it loads."""
    share_cores(world_size)
    started = time.monotonic()
    group = models.Collectives(FileStore(meeting, world_size), rank, world_size)
    generator = models.Generator(checkpoint.config(), group, dtype=DTYPE)
    checkpoint.load(generator)
    loaded, token = time.monotonic(), _first_token(generator)
    parent.send(Timing(started, loaded, time.monotonic(), token, 0))
    parent.recv()  # Until the others have theirs.


def _first_token(generator: models.Generator) -> int:
    return generator.generate([[1]], 1, temperature=0)[0][0]
