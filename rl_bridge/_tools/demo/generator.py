"""One rank of an elastic tensor-parallel generator."""

import contextlib
import threading
import time

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from ... import GroupView, blocking, models
from ..procs import Parent
from .messages import Generate, Job, Probe, Stop, Sync, inbox_of
from .task import NEW_TOKENS, Sums, batch
from .trainer import TRAINERS

_GROUP = "generator"


class _Builder:
    """Builds the generator for each layout of the group, and aborts the process groups of earlier ones."""

    def __init__(self, config: PreTrainedConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        self._lock = threading.Lock()
        self._newest = 0
        self._groups: dict[int, models.Collectives] = {}

    def build(self, view: GroupView) -> models.Generator:
        group = models.Collectives(view.store, view.rank, view.world_size, self._device)
        with self._lock:
            self._groups[view.epoch] = group
        self.changed(view)  # The two are called on different threads, in either order.
        return models.Generator(self._config, group)

    def changed(self, view: GroupView) -> None:
        with self._lock:
            self._newest = max(self._newest, view.epoch)
            for epoch in [epoch for epoch in self._groups if epoch < self._newest]:
                self._groups.pop(epoch).abort(f"the group changed ({view.reason})")


def serve(parent: Parent, job: Job, rank: int, world_size: int) -> None:
    builder = _Builder(AutoConfig.from_pretrained(job.folder), job.device(TRAINERS + rank))
    task = Sums(AutoTokenizer.from_pretrained(job.folder))
    with (
        blocking.Subscriber(
            job.url,
            builder.build,
            group=_GROUP,
            rank=rank,
            world_size=world_size,
            on_group_change=builder.changed,
        ) as subscriber,
        contextlib.ExitStack() as stack,
    ):
        # Every rank has them, since any may come to be the first.
        outboxes = [
            stack.enter_context(blocking.Outbox(job.url, inbox_of(t), group=_GROUP)) for t in range(TRAINERS)
        ]
        parent.send(None)
        while not isinstance(request := parent.recv(Sync | Generate | Probe | Stop), Stop):
            try:
                parent.send(_answer(subscriber, outboxes, task, request))
            except models.CollectiveError as error:
                parent.send(str(error))


def _answer(
    subscriber: blocking.Subscriber,
    outboxes: list[blocking.Outbox],
    task: Sums,
    request: Sync | Generate | Probe,
) -> object:
    match request:
        case Sync(version, size):
            subscriber.sync(min_version=version)
            while subscriber.world_size != size:  # This rank may not have heard of the change yet.
                subscriber.sync()
            return time.monotonic()
        case Generate(seed):
            completions = subscriber.weights.generate(task.prompts, NEW_TOKENS, seed=seed)
            if subscriber.rank == 0:
                rollouts = task.score(completions)
                for trainer, outbox in enumerate(outboxes):
                    outbox.put(batch(rollouts[trainer::TRAINERS]), version=subscriber.version)
            return completions
        case Probe(tokens):
            return subscriber.weights.logits([tokens])[0].numpy().tobytes()
