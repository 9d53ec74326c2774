"""A model that the user has split, and what is refused."""

import threading

import pytest
import torch

from resilience import LayoutError, ntp
from rl_bridge import models
from rl_bridge.blocking import Job
from tests.procs import until
from tests.resilience.ntp.mlp import HIDDEN, SPLITS, build, compute, reference_losses, trainer_for
from tests.resilience.ntp.rig import die
from tests.rl_bridge.models import tiny
from transport import Closed


def boosted(parent, url, replica, rank):
    paces, losses = [], []
    options = {"degrees": (3, 3), "replica": replica, "rank": rank, "start": 100, "shrink_batch": True}
    with trainer_for(url, power=paces.append, power_cap=2, **options) as trainer:
        while trainer.steps < 106:
            if (replica, rank, trainer.steps) == (1, 0, 103):
                die()
            losses.append(trainer.step(compute))
    return losses, paces


def test_fused_weights_micro_batches_momentum_and_the_power_hook(spawn, url):
    children = {(p, r): spawn(boosted, url, p, r) for p in range(2) for r in range(3)}
    (losses, healthy), (same, reduced) = children[0, 0].recv(), children[1, 2].recv()
    assert losses == same == pytest.approx(reference_losses(range(100, 106)), rel=1e-12)
    assert {pace.power for pace in healthy} == {1.0}
    # The busiest rank has 5 units instead of 4. On leaving, the power goes back.
    assert [(pace.speedup, pace.batch) for pace in reduced] == [(1, 6), (1.25, 6), (1, 6)]
    assert 1.25 < reduced[1].power < 2


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"degrees": ()}, "degrees"),
        ({"degrees": 8}, "degrees"),
        ({"replica": 1}, "replica"),
        ({"rank": 1}, "rank=1"),
        ({"batch": 0}, "batch"),
        ({"min_degree": 2}, "min_degree"),
        ({"splits": {}}, "splits"),
        ({"splits": SPLITS | {"down": 1}}, "'down'"),
        ({"splits": SPLITS | {"down": ntp.Split(0, HIDDEN)}}, "'down' has the shape"),
        ({"splits": {"down": None}}, "no 'gate_up'"),
        ({"build": lambda place: build(place)[0]}, "a model and its optimizer"),
        ({"build": lambda place: (build(place)[0], build(place)[1])}, "not the model's"),
        ({"build": None}, "build"),
        ({"power": 1.3}, "power"),
        ({"power": print, "power_cap": 0.5}, "power_cap"),
    ],
)
def test_bad_arguments_are_named(url, changes, text):
    with pytest.raises((LayoutError, TypeError, ValueError), match=text), trainer_for(url, **changes):
        pass


def test_a_wrong_step_function_applies_nothing_and_the_next_one_works(url):
    def twice(step):
        compute(step)
        compute(step)

    with trainer_for(url) as trainer:
        for function, text in (lambda step: None, "must call step.backward"), (twice, "twice"):
            with pytest.raises(RuntimeError, match=text):
                trainer.step(function)
        assert trainer.steps == 0
        assert trainer.step(compute) == pytest.approx(reference_losses([0])[0])
    with pytest.raises(Closed):
        trainer.step(compute)


def test_an_optimizer_whose_state_cannot_move_is_refused_at_its_first_step(url):
    def factored(place):
        model = build(place)[0]
        return model, torch.optim.Adafactor(model.parameters())

    with trainer_for(url, build=factored) as trainer, pytest.raises(LayoutError, match="element-wise"):
        trainer.step(compute)


def test_ranks_that_disagree_or_never_come_are_named(url):
    errors = []

    def first():
        with pytest.raises(TimeoutError) as caught, trainer_for(url, degrees=(1, 1), timeout=2):
            pass
        errors.append(str(caught.value))

    def second():
        with pytest.raises(LayoutError) as caught:
            trainer_for(url, degrees=(1, 1), replica=1, batch=13).__enter__()
        errors.append(str(caught.value))

    with Job(url) as job:
        (thread := threading.Thread(target=first)).start()
        until(job.members)
    second()
    thread.join()
    assert "must be given the same splits, degrees, batch" in errors[0]
    assert "replicas [1]" in errors[1]


def test_trainable_names_what_it_lacks(url):
    config = tiny.config("llama")
    with pytest.raises(LayoutError, match="not 'gpt2'"):
        models.splits(tiny.config("gpt2"))
    wrong = tiny.model("llama", vocab_size=50).state_dict()
    for weights, text in (None, "must have the full"), (wrong, r"shape \(50, 24\)"):

        def build(place, weights=weights):
            return models.trainable(config, place, weights)

        with pytest.raises(LayoutError, match=text):
            trainer_for(url, splits=models.splits(config), build=build).__enter__()
