"""Nonuniform training on torch's NCCL backend: a kill and a replacement, and the order of launches."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch

from resilience.ntp._gradients import GradientSync
from resilience.ntp._routes import Gradient
from resilience.ntp._units import FusedSplit, Seat, Split
from tests.fault_points import arm
from tests.procs import until
from tests.resilience.ntp import mlp

from . import hardware

STEPS = 8


def _as_if_on_gpus_of_their_own():
    hardware.nccl_host()
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    arm("collectives.gathered", _tell_apart)


def _tell_apart(gpus):
    gpus[:] = [f"{gpu}-{rank}" for rank, gpu in enumerate(gpus)]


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


class _Communicator:
    """Notes each launch and, as NCCL does, never makes its caller wait."""

    world_size, device = 2, torch.device("cpu")

    def __init__(self, name, launches):
        self._start_all_reduce = self._start_all_to_all = lambda *_: launches.append(name)


def _launches(seat, heads):
    """The order in which one rank of a replica launches on its groups, in a backward pass over four layers."""
    cuts = [FusedSplit((Split(0, units),)) for units in (6, 6, heads, 6)]
    gradients = [Gradient(str(layer), (cut.size,), "float32", 4, cut) for layer, cut in enumerate(cuts)]
    parameters = {g.name: torch.ones(sum(map(len, g.cut.held(seat))), requires_grad=True) for g in gradients}
    launches, hidden = [], torch.ones((), requires_grad=True)
    groups = {name: _Communicator(name, launches) for name in ("model", "out", "across", "back")}
    for parameter in parameters.values():
        hidden = hidden * parameter.sum() if len(parameter) else hidden.clone()
        hidden.register_hook(lambda _: launches.append("model"))
    GradientSync(gradients, parameters, seat, 1, SimpleNamespace(**groups), 1).backward(
        hidden, 1, overlap=True
    )
    return launches


@pytest.mark.parametrize("heads", [2, 3], ids=["a-rank-without-heads", "heads-on-every-rank"])
def test_all_ranks_launch_on_their_groups_in_one_order_and_overlap_where_they_can(heads):
    first, *others = (_launches(Seat(3, 3, rank), heads) for rank in range(3))
    assert first[:5] == ["model", "out", "across", "back", "model"]
    assert others == [[name for name in first if name != "across"]] * 2
