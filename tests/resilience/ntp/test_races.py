"""Narrow moments, each held open on purpose, with a model that costs nothing."""

import gc
import math
import signal
import threading
import time
import types
import weakref
from datetime import timedelta

import anyio
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import Store
from torch.utils.checkpoint import checkpoint

from resilience import GroupChanged, LayoutError, RunFinished, _collectives, ntp
from resilience._membership.records import MEETING
from resilience.ntp import _regrouping
from resilience.ntp._epochs import seating
from rl_bridge.blocking import Coordinator, Job
from tests.chaos.leaks import usage
from tests.fault_points import arm, die, once, tune
from tests.procs import times_out_saying, until
from tests.resilience.ntp.rig import barrier, start_all

from . import mlp

STEPS = 5
EXPECTED = pytest.approx(mlp.reference_losses(range(STEPS)), rel=1e-12)


def run(trainer, steps=STEPS, compute=mlp.compute):
    return [trainer.step(compute) for _ in range(trainer.steps, steps)]


def train(parent, url, seat):
    with mlp.trainer_for(url, **seat) as trainer:
        return run(trainer)


def lose_the_answer(*_):
    raise ntp.CollectiveError("the last message of the commit was lost")


def stumble(step):
    mlp.compute(step)
    raise ntp.CollectiveError("a link was cut")


def stumbling(times):
    attempts = iter([stumble] * times)
    return lambda step: next(attempts, mlp.compute)(step)


def roll_forward(parent, url, seat):
    attempts = []

    def only_the_first_hears(_):
        barrier(trainer)
        if seat["rank"]:
            lose_the_answer()

    def compute(step):
        attempts.append(step.index)
        mlp.compute(step)
        if step.index in (2, STEPS - 1):
            once("vote.counted", only_the_first_hears)

    with mlp.trainer_for(url, **seat) as trainer:
        return run(trainer, compute=compute), attempts


def test_a_rank_that_missed_the_commit_applies_the_step_without_running_it_again(spawn, url):
    first, second = (child.recv() for child in start_all(spawn, roll_forward, url, (2,)))
    assert first[0] == second[0] == EXPECTED
    assert second[1] == list(range(STEPS))


def apply_and_die(parent, url, seat):
    with mlp.trainer_for(url, **seat) as trainer:
        losses = run(trainer, 2)
        if seat["replica"]:
            run(trainer, 3)
            die()

        def lose_it_and_the_other(_):
            until(lambda: trainer._core.ended)
            raise ntp.CollectiveError("lost")

        once("vote.counted", lose_it_and_the_other)
        return losses + run(trainer)


def test_a_step_that_only_a_dead_rank_applied_runs_again(spawn, url):
    assert start_all(spawn, apply_and_die, url, (1, 1))[0].recv() == EXPECTED


def interrupted(parent, url, seat):
    def interrupt():
        raise KeyboardInterrupt

    with mlp.trainer_for(url, **seat) as trainer:
        run(trainer, 2)
        if seat["replica"]:
            once("step.committed", interrupt)
            with pytest.raises(KeyboardInterrupt):
                trainer.step(mlp.compute)
        losses = {}
        while trainer.steps < STEPS:
            loss = trainer.step(mlp.compute)
            losses[trainer.steps - 1] = loss
        return losses


def test_ctrl_c_between_commit_and_update_does_not_leave_a_rank_behind(spawn, url):
    for child in start_all(spawn, interrupted, url, (1, 1)):
        losses = child.recv(20)
        assert [losses[3], losses[4]] == pytest.approx(EXPECTED.expected[3:], rel=1e-12)


def test_a_commit_that_gives_garbage_applies_nothing(url):
    def garble(sums):
        sums[:] = [0.0] * len(sums)

    with mlp.trainer_for(url) as trainer:
        once("vote.counted", garble)
        assert run(trainer) == EXPECTED


def miss_the_start(parent, url, seat):
    def and_yet_fail():
        raise GroupChanged("it ended just as the last rank became ready")

    with mlp.trainer_for(url, **seat) as trainer:
        losses = run(trainer, 2)
        if seat["rank"]:
            once("regrouping.all_ready", and_yet_fail)
        return losses + run(trainer, compute=stumbling(seat["rank"]))


def test_a_rank_that_misses_the_start_of_its_own_epoch_keeps_its_state(spawn, url):
    for child in start_all(spawn, miss_the_start, url, (2,)):
        assert child.recv() == EXPECTED


def diverge(parent, url, seat):
    def compute(step):
        step.backward(step.model["unused"].sum() * math.nan)

    with mlp.trainer_for(url, **seat) as trainer:
        if seat["rank"]:
            once("vote.counted", lose_the_answer)
        losses, membership = run(trainer, 2, compute), trainer._core.membership
        return losses, membership.roster.members[membership.me.id] == membership.me


def test_a_loss_of_nan_is_passed_on_and_its_record_comes_to_rest(spawn, url):
    for child in start_all(spawn, diverge, url, (2,)):
        losses, at_rest = child.recv(20)
        assert all(map(math.isnan, losses))
        assert at_rest


def build_ornate(place):
    model = mlp.build(place)[0].bfloat16()
    for name in "in_place", "replaced":
        model.register_buffer(name, torch.zeros(()))
    groups = [{"params": [model["gate_up"], model["unused"]]}, {"params": [model["down"]], "lr": 0.5}]
    return model, torch.optim.AdamW(groups, 0.01)


def ornate(parent, url, seat, late=False):
    failures = {1}

    def compute(step):
        model, inputs = step.model, mlp.inputs_of(step.index)[step.samples].bfloat16()
        model.in_place += 1
        model.replaced = model.replaced + 1
        if step.index == 0:  # so a replacement has to be told
            step.optimizer.param_groups[1]["lr"] = np.cos(1.0) / 100
        step.backward(checkpoint(mlp.loss_of, model, inputs, step.place.sum_over_ranks, use_reentrant=False))
        if step.index in failures:
            failures.clear()
            raise ntp.CollectiveError("a link was cut")

    splits = mlp.SPLITS | {"in_place": None, "replaced": None}
    with mlp.trainer_for(url, splits=splits, build=build_ornate, **seat) as trainer:
        if not late:
            run(trainer, 3, compute)
            if seat["replica"]:
                die()
            # If the death cut its last vote short, it has regrouped alone already.
            until(lambda: trainer._core.ended or trainer.degrees == (1, 0))
            parent.recv()
            until(lambda: len(seating(trainer._core.membership.roster, 2)) == 2)
        run(trainer, STEPS, compute)
        weights = {name: t.tolist() for name, t in trainer.model.state_dict().items()}
        return weights, [group["lr"] for group in trainer.optimizer.param_groups]


def test_buffers_count_each_step_once_and_move_with_bf16_weights_and_parameter_groups(spawn, url):
    survivor, victim = start_all(spawn, ornate, url, (1, 1))
    assert victim.join() == -signal.SIGKILL
    replacement = spawn(ornate, url, {"degrees": (1, 1), "replica": 1, "rank": 0}, True)
    with Job(url) as job:
        until(lambda: len(job.members()) == 2)
    weights, rates = survivor.ask("go on")
    assert (weights["in_place"], weights["replaced"], rates) == (STEPS, STEPS, [0.01, np.cos(1.0) / 100])
    assert replacement.recv() == (weights, rates)


def test_a_parameter_that_thaws_is_refused_rather_than_left_out_of_the_sum(url):
    with mlp.trainer_for(url) as trainer:
        trainer.model["frozen"].requires_grad_()
        with pytest.raises(LayoutError, match="requires_grad of 'frozen'"):
            trainer.step(mlp.compute)


def wait_to_be_killed(parent, url, seat):
    with mlp.trainer_for(url, lease=100, **seat) as trainer:
        parent.send(run(trainer, 2))
        parent.recv()


def train_whole(parent, url, seat):
    with mlp.trainer_for(url, **seat) as trainer:
        return trainer.degrees, run(trainer)


@pytest.mark.parametrize("degrees", [(2, 2), (1,)])
def test_a_job_starts_again_among_the_records_of_a_dead_one(spawn, url, degrees):
    dead = start_all(spawn, wait_to_be_killed, url, (2, 2))
    for action in "recv", "freeze", "kill":  # frozen first, so that none reports another's death
        for child in dead:
            getattr(child, action)()
    seats = [
        {"degrees": degrees, "replica": p, "rank": r} for r in range(degrees[0]) for p in range(len(degrees))
    ]
    with Job(url) as job:
        children = [spawn(train_whole, url, seat) for seat in seats[:-2]]
        until(lambda: len(job.members()) == (len(children) or len(dead)))
    children += [spawn(train_whole, url, seat) for seat in seats[-2:]]
    for child in children:
        assert child.recv() == (degrees, EXPECTED)


def one_job_after_another(parent, url, seat):
    if seat["rank"]:
        arm("regrouping.leaving", lambda: anyio.sleep(0.2))
    return [train(parent, url, seat) for _ in range(2)]


def test_the_same_processes_run_one_job_after_another(spawn, url):
    for child in start_all(spawn, one_job_after_another, url, (2,)):
        assert child.recv() == [EXPECTED] * 2


def finish_when_told(parent, url, seat):
    with mlp.trainer_for(url, **seat) as trainer:
        losses = run(trainer)
        if seat["replica"]:
            die()
        parent.send(losses)
        until(lambda: len(trainer._core.membership.roster.members) == 2 and trainer._core.ended)


def test_a_death_after_the_last_step_holds_nobody_up_and_its_replacement_is_told(spawn, url):
    survivor, victim = start_all(spawn, finish_when_told, url, (1, 1))
    assert (survivor.recv(), victim.join()) == (EXPECTED, -signal.SIGKILL)
    with pytest.raises(RunFinished):
        train(None, url, {"degrees": (1, 1), "replica": 1, "rank": 0})
    assert survivor.recv() is None


def form_slowly(parent, url, seat):
    with mlp.trainer_for(url, **seat) as trainer:
        losses, core = run(trainer, 2), trainer._core
        if seat["rank"]:
            die()
        until(lambda: core.ended)

        def keys():
            return [key for key in list(core.membership.roster.records) if core.epoch.scope in key]

        def until_the_others_keys_are_gone():
            until(keys)
            parent.send("forming")
            until(lambda: not keys())

        if seat["replica"]:
            once("epoch.beginning", until_the_others_keys_are_gone)
        return losses + run(trainer)


def test_a_replacement_that_comes_while_the_groups_form_holds_nobody_up(spawn, url):
    first, _, second = start_all(spawn, form_slowly, url, (2, 1))
    assert second.recv() == "forming"
    replacement = spawn(train, url, {"degrees": (2, 1), "replica": 0, "rank": 1})
    assert first.recv(20) == second.recv() == EXPECTED
    assert replacement.recv() == pytest.approx(EXPECTED.expected[2:], rel=1e-12)


def never_load(parent, url, replica, timeout):
    def build(place):
        return parent.recv() if place.initial else mlp.build(place)

    mlp.trainer_for(url, build=build, degrees=(1, 1), replica=replica, timeout=timeout).__enter__()


def test_a_first_replica_that_never_loads_is_named(spawn, url):
    def second(timeout):
        spawn(never_load, url, 1, timeout).recv()

    spawn(never_load, url, 0, 600)
    with Job(url) as job:
        until(job.members)
    times_out_saying("training cannot begin: .* rank 0 of replica 0", second, timeout=1)


def test_a_start_without_its_store_ends():
    coordinator = Coordinator().__enter__()

    once("regrouping.meeting", lambda: anyio.to_thread.run_sync(coordinator.__exit__, None, None, None))
    with pytest.raises(TimeoutError, match="training cannot begin"):
        mlp.trainer_for(coordinator.url, timeout=1).__enter__()


def long_outage(parent, url, seat):
    with mlp.trainer_for(url, **seat) as trainer:
        losses, membership = run(trainer, 2), trainer._core.membership
        if seat["rank"]:
            parent.recv()
            return losses + run(trainer)

        async def outage():
            """The store keeps its records, as etcd does, and is away for longer than `timeout`."""
            store = membership.store
            tune(_regrouping, "time", types.SimpleNamespace(monotonic=lambda: time.monotonic() + 1000))
            await store.aclose()
            await membership.changed.until(lambda: membership.store not in (store, None))
            once("regrouping.waiting", back)

        async def back():
            parent.send("back")

        trainer._core.end("a link was cut")
        once("regrouping.waiting", outage)
        return losses + run(trainer)


def test_nobody_is_dropped_for_the_time_that_the_store_was_away(spawn, url):
    waiting, late = start_all(spawn, long_outage, url, (2,))
    assert waiting.recv() == "back"
    assert late.ask("go on") == waiting.recv() == EXPECTED


def connect_to_the_dead(parent, path, rank):
    """Gloo picks which end listens, and only that one waits, so there are several groups."""
    tune(_collectives, "_GLOO_CONNECT", timedelta(seconds=0.2))

    class Silent(Store):
        """It gives its address, and never hears the other's."""

        def set(self, key, value):
            files.set(key, value)

        def check(self, keys):
            return files.check(keys)

        def get(self, key):
            return files.get(key) if "gpu" in key or "handle" in key else threading.Event().wait()

        def wait(self, *_):
            threading.Event().wait()

    files = dist.FileStore(path)
    store = Silent() if rank else files
    groups = [
        _collectives.Collectives(dist.PrefixStore(str(n), store), rank, 2, timeout=600) for n in range(8)
    ]
    if rank:
        parent.recv()
    return until(lambda: all(group._formed.done() for group in groups))


def test_a_group_gives_up_on_a_rank_that_never_connects_long_before_its_timeout(spawn, tmp_path):
    waiting, _ = (spawn(connect_to_the_dead, str(tmp_path / "store"), rank) for rank in range(2))
    assert waiting.recv()


def timeout_once_connected(parent, url, seat):
    def compute(step):
        parent.send(step.place._group._backend.options._timeout)
        mlp.compute(step)

    with mlp.trainer_for(url, timeout=77, **seat) as trainer:
        trainer.step(compute)


def test_collectives_get_the_whole_timeout(spawn, url):
    for child in start_all(spawn, timeout_once_connected, url, (2,)):
        assert child.recv() == timedelta(seconds=77)


def regroup_often(parent, url, seat):
    def held():
        until(lambda: len(trainer._core.membership.roster.members) == 3)
        return usage(), sum(key.startswith(MEETING) for key in list(trainer._core.membership.roster.records))

    with mlp.trainer_for(url, **seat) as trainer:
        run(trainer, 1, stumbling(2))
        before, sync = held(), weakref.ref(trainer._sync)
        gc.disable()  # A rank's memory cannot wait for the collector.
        for steps in 2, 3:
            run(trainer, steps, stumbling(4))
        until(lambda: sync() is None)
        until(lambda: not held()[0].exceeds(before[0], (2, 2, 8, 3000)))
        until(lambda: held()[1] <= before[1])
        run(trainer, 4)


def test_many_regroupings_leave_nothing_behind(spawn, url):
    for child in start_all(spawn, regroup_often, url, (2, 1)):
        child.recv()
