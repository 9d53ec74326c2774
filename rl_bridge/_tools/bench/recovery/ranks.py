"""The generator processes of the benchmark. Times are on the monotonic clock, which they all share."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch
from torch._C._distributed_c10d import FileStore

from resilience._layout import whole

from .... import GroupView, Shard, blocking, models
from ...checkpoints.reading import config_of
from ...procs import Parent
from ..harness import rest, share_cores
from ..sync.ours import TIMEOUT
from ..sync.rank import Job, mask
from ..sync.workload import DTYPE, Workload


class Timing(msgspec.Struct):
    allocating: float  # When the weights function was last called.
    applied: float
    served: float
    token: int | None
    bytes_fetched: int  # Since the timing before.


class Elastic:
    """A rank that takes its new shards in place when its group changes.

    Unless it `decodes`, it has only its shards, and no model or process group.
    """

    def __init__(self, parent: Parent, job: Job, rank: int, world_size: int, decodes: bool) -> None:
        share_cores(world_size)
        self._job, self._decodes, self._config = job, decodes, config_of(str(job.workload.folder))
        self._options: dict[str, Any] = {"rank": rank, "world_size": world_size, "linger": 0} | job.options
        self._stack = contextlib.ExitStack()
        self._group: models.Collectives | None = None

    def join(self, group: str) -> None:
        subscriber = blocking.Subscriber(self._job.url, self._allocate, group=group, **self._options)
        self._subscriber, self._fetched = self._stack.enter_context(subscriber), 0

    def sync(self, version: int, world_size: int) -> Timing:
        subscriber = self._subscriber
        while (subscriber.version, subscriber.world_size) != (version, world_size):
            subscriber.sync(timeout=TIMEOUT)
        applied = time.monotonic()
        token = _first_token(subscriber.weights) if self._decodes else None
        before, self._fetched = self._fetched, subscriber.statistics().bytes_fetched
        return Timing(self._allocating, applied, time.monotonic(), token, self._fetched - before)

    def fetch(self, version: int) -> None:
        self._staged = self._subscriber.fetch(version, timeout=TIMEOUT)

    def verify(self, version: int) -> None:
        for name, shard, stored in _stored(self._job.workload, self._subscriber.weights):
            expected = stored.to(DTYPE).view(torch.int16) ^ mask(version)
            if not torch.equal(shard.tensor.view(torch.int16), expected):
                raise ValueError(f"version {version} of {name}{shard.box} differs from the checkpoint")
        rest()

    def leave(self) -> None:
        self._stack.close()
        del self._subscriber
        rest()

    def _allocate(self, view: GroupView) -> Mapping[str, Shard]:
        self._allocating = time.monotonic()
        if not self._decodes:
            return models.layout(self._config, view.rank, view.world_size).allocate(DTYPE)
        if self._group:
            self._group.abort()
        self._group = models.Collectives(view.store, view.rank, view.world_size)
        return models.Generator(self._config, self._group, dtype=DTYPE)


def relaunch(parent: Parent, rank: int, world_size: int, workload: Workload, meeting: str) -> None:
    """The peer: no coordinator and no trainer. Its process group forms while it loads."""
    share_cores(world_size)
    started = time.monotonic()
    group = models.Collectives(FileStore(meeting, world_size), rank, world_size)
    generator = models.Generator(config_of(str(workload.folder)), group, dtype=DTYPE)
    for _, shard, stored in _stored(workload, generator):
        shard.tensor.copy_(stored)
    loaded, token = time.monotonic(), _first_token(generator)
    parent.send(Timing(started, loaded, time.monotonic(), token, 0))
    parent.recv()  # Until the others have theirs.


def _stored(workload: Workload, shards: Mapping[str, Shard]) -> Iterator[tuple[str, Shard, torch.Tensor]]:
    """Each shard with its slice of the checkpoint, of which only those pages are read."""
    for entry, full in workload.tensors():
        shard = shards[entry.name]
        yield entry.name, shard, full[shard.box.slices(whole(entry.shape))]


def _first_token(generator: models.Generator) -> int:
    return generator.generate([[1]], 1, temperature=0)[0][0]
