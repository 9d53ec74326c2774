"""One training rank. It runs at its own pace, and the first one reports each step."""

import signal
import time
from typing import Any

import msgspec
import torch
import xxhash
from transformers import AutoConfig

from resilience import LayoutError, ntp

from .... import models
from ...checkpoints.reading import Checkpoint
from ...procs import Parent
from ...ranks import take_gpu
from ..job import DemoError, Job

REPLICAS = 2
BATCH = 8
_LENGTH = 32  # tokens in a sample
_LEARNING_RATE = 1e-4
_LEASE = 60  # Ranks may outnumber the cores. A kill is seen at once all the same.

Digests = dict[str, bytes]


class Script(msgspec.Struct):
    """Steps count from 1."""

    tp: int
    steps: int
    text: list[int]

    @property
    def whole_at(self) -> int:
        """The first step with the replacement, which starts while the one before is running."""
        return max(3, 2 * self.steps // 3 + 1)

    @property
    def kill_at(self) -> int:
        return min(self.steps // 3 + 1, self.whole_at - 2)

    def batch(self, index: int) -> torch.Tensor:
        """It depends on nothing but the step, so a step that is run again sees the same samples."""
        windows = torch.tensor(self.text).unfold(0, min(_LENGTH, len(self.text)), 1)
        return windows[torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(index))]


class Stepped(msgspec.Struct):
    loss: float
    degrees: tuple[int, ...]
    samples: int  # that the first replica took
    seconds: float
    ended: float  # On the monotonic clock, which all processes of one machine share.
    goodput: ntp.Goodput


def train(
    parent: Parent, job: Job, script: Script, replica: int, rank: int, doomed: bool
) -> tuple[int, Digests]:
    """Returns the rank's number at the end, and a digest of each tensor that it then holds."""
    config, degrees = AutoConfig.from_pretrained(job.folder), (script.tp,) * REPLICAS

    def build(place: ntp.Place) -> tuple[Any, torch.optim.Optimizer]:
        try:  # The files are mapped, so a rank takes memory only for its own part.
            model = models.trainable(config, place, Checkpoint(job.folder).tensors if place.initial else None)
        except (LayoutError, OSError, ValueError) as error:
            raise DemoError(f"cannot load the weights in {job.folder}: {error}") from error
        return model, torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, fused=True)

    def await_kill(_: torch.Tensor) -> None:
        parent.send(None)
        signal.pause()

    def compute(step: ntp.Step) -> None:
        model: Any = step.model
        if doomed and step.index + 1 == script.kill_at:
            layers = model.model.layers
            layers[len(layers) // 2].input_layernorm.weight.register_hook(await_kill)
        tokens = script.batch(step.index)[step.samples].to(step.place.device)
        step.backward(model(input_ids=tokens, labels=tokens, use_cache=False).loss)

    with ntp.Trainer(
        job.url,
        models.splits(config),
        build,
        degrees=degrees,
        replica=replica,
        rank=rank,
        batch=BATCH,
        device=take_gpu(replica * script.tp + rank),
        lease=_LEASE,
    ) as trainer:
        while trainer.steps < script.steps:
            if trainer.steps + 2 == script.whole_at and trainer.degrees != degrees:
                _await_replacement(trainer)
            started = time.monotonic()
            loss, ended = trainer.step(compute), time.monotonic()
            if replica == rank == 0:
                goodput = trainer.goodput.read()
                parent.send(
                    Stepped(loss, trainer.degrees, trainer.pace.batch, ended - started, ended, goodput)
                )
        return trainer.place.rank, _digests(trainer)


def _await_replacement(trainer: ntp.Trainer) -> None:
    """A real job would train on. A small model's last step could be over before the new process is up."""
    core = trainer._core
    while core and not (core.outgrown or core.ended):
        time.sleep(0.005)
    trainer.goodput.charge("waiting")


def _digests(trainer: ntp.Trainer) -> Digests:
    tensors: dict[str, torch.Tensor] = {}
    for name, parameter in trainer.model.named_parameters():
        tensors[name] = parameter
        tensors |= {f"AdamW's {key} of {name}": t for key, t in trainer.optimizer.state[parameter].items()}
    return {name: xxhash.xxh3_128_digest(t.detach().cpu().numpy().tobytes()) for name, t in tensors.items()}
