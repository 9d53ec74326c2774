"""A job that fitted on its GPU must still fit, so snapshots and staging move to the host when room is short."""

import pytest
import torch

from resilience._transfer import MemoryPlace
from rl_bridge import blocking

from . import rigs

GIB = 1 << 30


def _pinned(parent, case):
    """With 16 GiB free and a peak of 10 GiB more than now. Host memory stands for the GPU's here."""
    home = torch.device(case.device)
    return [
        MemoryPlace.beside(home, 4 * GIB).pinned,
        MemoryPlace.beside(home, 7 * GIB).pinned,
        MemoryPlace.beside(home, 4 * GIB, peak=13 * GIB).pinned,
        MemoryPlace.beside(home, 7 * GIB, chosen=home).pinned,
    ]


@pytest.mark.parametrize("case", [case for case in rigs.cases("cuda_ipc") if not case.marks])
def test_room_is_judged_beside_the_peak(spawn, case, monkeypatch):
    monkeypatch.setitem(case.env, "STANDIN_PEAK_BYTES", str(10 * GIB))
    assert rigs.start(spawn, case, _pinned).recv() == [False, True, True, False]


def _sync_between_steps_that_fill_the_gpu(parent, case):
    source, target = ({"w": torch.zeros(GIB, dtype=torch.uint8, device="cuda")} for _ in range(2))
    activations = torch.cuda.mem_get_info()[0] - GIB
    with (
        blocking.Coordinator("127.0.0.1:0") as coordinator,
        blocking.Subscriber(coordinator.url, target) as subscriber,
        blocking.Publisher(coordinator.url, backend="tcp") as publisher,
    ):
        for version in 1, 2, 3:
            torch.empty(activations, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
            source["w"].fill_(version)
            publisher.publish(source, version)
            assert subscriber.sync(timeout=60) == int(target["w"].min()) == int(target["w"].max()) == version


@pytest.mark.parametrize("case", [case for case in rigs.cases("cuda_ipc") if case.marks])
def test_a_step_that_fitted_still_fits(spawn, case):
    rigs.start(spawn, case, _sync_between_steps_that_fill_the_gpu).recv(timeout=150)
