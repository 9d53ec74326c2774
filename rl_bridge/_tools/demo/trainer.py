"""One FSDP2 trainer rank."""

import time
from typing import Any

import msgspec
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ... import blocking
from ..procs import Parent
from ..ranks import share_gpus, take_gpu, world
from .checkpoint import load_model
from .job import Job

TRAINERS = 2
_LEARNING_RATE = 1e-5


class Published(msgspec.Struct):
    started: float  # On the monotonic clock, which all processes of one machine share.
    stall: float
    bytes_sent: int


def inbox_of(trainer: int) -> str:
    return f"rollouts-{trainer}"


class Trainer:
    def __init__(self, parent: Parent, job: Job, rank: int) -> None:
        self._device = take_gpu(rank)
        parent.enter(world("gloo" if share_gpus(TRAINERS) else "nccl", job.meeting, rank, TRAINERS))
        self._model = model = load_model(job.folder)
        mesh = init_device_mesh(self._device.type, (TRAINERS,))
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, weight_decay=0, fused=True)
        self._publisher = parent.enter(blocking.Publisher(job.url, rank=rank, world_size=TRAINERS))
        self._inbox = parent.enter(blocking.Inbox(job.url, inbox_of(rank)))

    def step(self, version: int) -> float:
        """Train on the rollouts of this version, and return their mean reward."""
        rollouts = self._inbox.get(min_version=version).tensors
        _loss(self._model, rollouts, self._device).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # Or the step's tail would be timed as the stall.
        return float(rollouts["rewards"].mean())

    def publish(self, version: int) -> Published:
        started = time.monotonic()
        update = self._publisher.publish(self._model, version=version)
        stall = time.monotonic() - started
        return Published(started, stall, update.wait().bytes_sent)

    def logits(self, tokens: list[int]) -> bytes:
        """FSDP gathers each layer whole, so this is transformers' own unsharded computation."""
        with torch.no_grad():
            logits = self._model(torch.tensor([tokens], device=self._device), use_cache=False).logits
        return bytes(logits.cpu().numpy().tobytes())


def _loss(model: Any, rollouts: dict[str, torch.Tensor], device: torch.device) -> torch.Tensor:
    """REINFORCE: each sampled token's log-probability, weighted by its rollout's advantage."""
    batch, weight = rollouts["tokens"].to(device), rollouts["advantages"].to(device)
    first = int(rollouts["prompt_lengths"].min())
    logits = model(batch[:, :-1], use_cache=False, logits_to_keep=batch.shape[1] - first).logits
    chosen: torch.Tensor = logits.log_softmax(-1).gather(-1, batch[:, first:, None])[..., 0]
    return -(chosen * weight[:, first:]).sum() / len(batch)
