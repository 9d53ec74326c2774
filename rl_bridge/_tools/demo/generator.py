"""One rank of an elastic tensor-parallel generator."""

import threading
import time

import msgspec
from transformers import AutoConfig, AutoTokenizer

from transport._runtime import fault_point

from ... import GroupView, blocking, models
from ..procs import Parent
from ..ranks import take_gpu
from .job import Job
from .task import NEW_TOKENS, Sums, batch
from .trainer import TRAINERS, inbox_of

_GROUP = "generator"


class Broken(msgspec.Struct):
    """What a rank answers when its process group has broken."""

    reason: str


class Generator:
    def __init__(self, parent: Parent, job: Job, rank: int, world_size: int) -> None:
        self._config, self._device = AutoConfig.from_pretrained(job.folder), take_gpu(TRAINERS + rank)
        self._task = Sums(AutoTokenizer.from_pretrained(job.folder))
        self._lock, self._newest = threading.Lock(), 0
        self._groups: dict[int, models.Collectives] = {}  # by epoch
        self._subscriber = parent.enter(
            blocking.Subscriber(
                job.url,
                self._build,
                group=_GROUP,
                rank=rank,
                world_size=world_size,
                on_group_change=self._abort,
            )
        )
        # Every rank has them, since any may come to be the first.
        self._outboxes = [
            parent.enter(blocking.Outbox(job.url, inbox_of(t), group=_GROUP)) for t in range(TRAINERS)
        ]

    def sync(self, version: int, world_size: int) -> float:
        """Returns the time of the apply, once a group of this size holds this version."""
        self._subscriber.sync(min_version=version)
        while self._subscriber.world_size != world_size:  # This rank may not have heard of the change yet.
            self._subscriber.sync()
        fault_point("demo.synced", self._subscriber.weights)
        return time.monotonic()

    def generate(self, seed: int) -> list[list[int]] | Broken:
        """The group's first rank also scores the completions, and sends them to the trainers."""
        try:
            completions: list[list[int]] = self._subscriber.weights.generate(
                self._task.prompts, NEW_TOKENS, seed=seed
            )
        except models.CollectiveError as error:
            return Broken(str(error))
        if self._subscriber.rank == 0:
            rollouts = self._task.score(completions)
            for trainer, outbox in enumerate(self._outboxes):
                outbox.put(batch(rollouts[trainer::TRAINERS]), version=self._subscriber.version)
        return completions

    def logits(self, tokens: list[int]) -> bytes | Broken:
        try:
            return bytes(self._subscriber.weights.logits([tokens])[0].numpy().tobytes())
        except models.CollectiveError as error:
            return Broken(str(error))

    def _build(self, view: GroupView) -> models.Generator:
        group = models.Collectives(view.store, view.rank, view.world_size, self._device)
        with self._lock:
            self._groups[view.epoch] = group
        self._abort(view)  # The two are called on different threads, in either order.
        return models.Generator(self._config, group)

    def _abort(self, view: GroupView) -> None:
        """End the process groups of earlier layouts."""
        with self._lock:
            self._newest = max(self._newest, view.epoch)
            for epoch in [epoch for epoch in self._groups if epoch < self._newest]:
                self._groups.pop(epoch).abort(f"the group changed ({view.reason})")
