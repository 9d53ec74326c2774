"""rl-bridge, called as its users call it."""

import contextlib
from collections.abc import Iterator

from .... import blocking
from .rank import Rank, Sync

_TIMEOUT = 240


@contextlib.contextmanager
def bridge(rank: Rank) -> Iterator[Sync]:
    workload, url, backend = rank.job.workload, rank.job.options["url"], rank.job.options["backend"]

    def publish(version: int) -> None:
        publisher.publish(rank.shards, version=version)

    def fetch_and_apply(version: int) -> float:
        staged = subscriber.fetch(timeout=_TIMEOUT)
        paused = rank.now()
        staged.apply()
        return paused

    if rank.is_trainer:
        with blocking.Publisher(
            url, rank=rank.index, world_size=workload.trainers, backend=backend
        ) as publisher:
            yield publish
    else:
        with blocking.Subscriber(
            url,
            rank.shards,
            group="generators",
            rank=rank.index - workload.trainers,
            world_size=workload.generators,
            backend=backend,
        ) as subscriber:
            yield fetch_and_apply
