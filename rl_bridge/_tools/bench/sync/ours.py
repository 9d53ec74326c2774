"""rl-bridge, called as its users call it."""

import contextlib
from collections.abc import Iterator

from .... import blocking
from .rank import Rank, Sync

TIMEOUT = 240


@contextlib.contextmanager
def bridge(rank: Rank) -> Iterator[Sync]:
    """The job's options go to the publishers and the subscribers."""
    job, trainers = rank.job, rank.job.workload.trainers

    def publish(version: int) -> None:
        publisher.publish(rank.shards, version=version)

    def fetch_and_apply(version: int) -> float:
        staged = subscriber.fetch(timeout=TIMEOUT)
        paused = rank.now()
        staged.apply()
        return paused

    if rank.is_trainer:
        with blocking.Publisher(job.url, rank=rank.index, world_size=trainers, **job.options) as publisher:
            yield publish
    else:
        index, size = rank.index - trainers, job.workload.generators
        with blocking.Subscriber(
            job.url, rank.shards, group="generators", rank=index, world_size=size, **job.options
        ) as subscriber:
            yield fetch_and_apply
