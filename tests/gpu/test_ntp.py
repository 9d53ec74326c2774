"""Nonuniform training through a kill and a replacement, on torch's NCCL backend."""

import os
import signal

import pytest

from resilience._collectives import Collectives
from tests.procs import until
from tests.resilience.ntp import mlp

from . import hardware

STEPS = 8


def _as_if_on_gpus_of_their_own():
    hardware.nccl_host()
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    gather = Collectives._gather
    Collectives._gather = lambda self, store, topic, value: gather(
        self, store, topic, f"{value}-{os.getpid()}" if topic == "gpu" else value
    )


def _train(parent, url, device, replica, rank, doomed):
    if device == "cuda":
        _as_if_on_gpus_of_their_own()

    def compute(step):
        if doomed and step.index == 2:
            step.model["gate_up"].register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        mlp.compute(step)

    seen = {}
    with mlp.trainer_for(url, degrees=(3, 2), replica=replica, rank=rank, device=device, lease=20) as trainer:
        while trainer.steps < STEPS:
            if trainer.steps == 4 and trainer.degrees == (2, 2):
                until(lambda: trainer._core.outgrown or trainer._core.ended, 60)
            loss = trainer.step(compute)
            seen[trainer.steps - 1] = loss, trainer.degrees, trainer.place._group._nccl
    return seen


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_survives_a_kill_in_backward(spawn, url, device):
    seats = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]
    victim, *children = (spawn(_train, url, device, *seat, seat == (0, 0)) for seat in seats)
    assert victim.join() == -signal.SIGKILL
    children.append(spawn(_train, url, device, 0, 0, False))
    expected = mlp.reference_losses(range(STEPS))
    for child in children:
        seen = child.recv()
        for step, (loss, _, nccl) in seen.items():
            assert (loss, nccl) == (pytest.approx(expected[step], rel=1e-9), device == "cuda")
        assert seen[STEPS - 1][1] == (3, 2)
