"""Where a replacement's state comes from."""

import contextlib
import signal

import pytest

from tests.procs import until
from tests.resilience.ntp.rig import die, start_all
from transport._runtime import inject

from . import mlp


def run(trainer, steps=5):
    for _ in range(trainer.steps, steps):
        trainer.step(mlp.compute)


def cut_off_readers(parent, url, seat, marker=None):
    cuts = []

    def cut():
        """The holder that is read first fails, now and ever after."""
        with contextlib.suppress(FileExistsError):
            cuts.append(marker.touch(exist_ok=False))
        if cuts:
            raise ConnectionResetError

    with mlp.trainer_for(url, backend="tcp", **seat) as trainer:
        if marker is None:
            run(trainer, 1)
            if seat["replica"] == 2:
                die()
            run(trainer, 2)
            parent.send("regrouped")
            marker = parent.recv()
            until(lambda: trainer._core.outgrown)
        with inject("live.copying", cut):
            run(trainer)
        return len(cuts), {name: t.tolist() for name, t in trainer.model.state_dict().items()}


def test_a_replacement_gets_its_state_from_another_holder_when_one_fails(spawn, url, tmp_path):
    *holders, victim = start_all(spawn, cut_off_readers, url, (1, 1, 1))
    assert victim.join() == -signal.SIGKILL
    for holder in holders:
        assert holder.recv() == "regrouped"
        holder.send(tmp_path / "cut")
    replacement = spawn(cut_off_readers, url, {"degrees": (1, 1, 1), "replica": 2, "rank": 0}, tmp_path)
    cuts, weights = zip(*(child.recv() for child in [*holders, replacement]), strict=True)
    assert sum(cuts) == 1
    assert weights[0] == weights[1] == weights[2]


def test_a_backend_that_needs_its_sender_to_wait_is_refused(url):
    with pytest.raises(ValueError, match="'nccl' sends only while"):
        mlp.trainer_for(url, backend="nccl")
