"""A trainer that changes degree keeps publishing, in the same run."""

import pytest
import torch

from resilience import ntp
from rl_bridge.blocking import Publisher, Subscriber
from tests.fault_points import die, once
from tests.procs import until
from tests.resilience.ntp.rig import Rank, Run, barrier, reference, start, start_all
from transport import PeerLost

from . import mlp


def publish(parent, url, run, replica, rank, fault=None):
    me, delivered = Rank(url, run, replica, rank, fault), {}
    with me.trainer as trainer, Publisher(url, rank=trainer.rank, world_size=trainer.world_size) as publisher:
        trainer.on_regroup(publisher.reconfigure)
        while trainer.steps < run.steps:
            me.step()
            report = publisher.publish(trainer.shards(), version=trainer.steps).wait(60)
            delivered[trainer.steps] = report.delivered, report.dropped
    return delivered, me.degrees


@pytest.mark.parametrize(("min_degree", "reduced"), [(1, (2, 2)), (2, (3, 0))])
def test_generators_get_every_version_through_a_kill_and_a_replacement(spawn, url, min_degree, reduced):
    run = Run((3, 2), 7, whole_at=4, options={"min_degree": min_degree})
    victim = (0, 0) if reduced[1] else (1, 0)
    model, runs = run.full_model().requires_grad_(False), set()
    with Subscriber(url, model, group="gen") as subscriber:
        children = start(spawn, url, run, {victim: ("backward", 2)}, publish)
        for version in range(1, run.steps + 1):
            assert subscriber.sync(timeout=60) == version
            runs.add(subscriber._inner._front.core.membership.roster.head.stamp.run)
            expected = reference(Run(run.degrees, version))[2]
            torch.testing.assert_close(model.state_dict(), expected, rtol=1e-4, atol=1e-5)
            if version == 3:
                children[victim] = spawn(publish, url, run, *victim)
        results = [child.recv() for child in children.values()]
    assert len(runs) == 1
    assert all(outcome == (["gen"], {}) for delivered, _ in results for outcome in delivered.values())
    assert (results[1][1][2], results[1][1][6]) == (reduced, run.degrees)


def publish_as_some_miss_the_commit(parent, url, seat):
    """The dying rank publishes step 3, one survivor has applied it, and the other has yet to learn of that.

    The model has so few tensors that one rank has nothing to publish.
    """
    with (
        mlp.trainer_for(url, **seat) as trainer,
        Publisher(url, rank=trainer.rank, world_size=trainer.world_size) as publisher,
    ):
        trainer.on_regroup(publisher.reconfigure)
        me, outcomes = trainer.rank, {}

        def lose_it_and_a_rank(_):
            until(lambda: trainer._core.ended)
            raise ntp.CollectiveError("lost")

        while trainer.steps < 5:
            if (me, trainer.steps) == (0, 2):
                once("vote.counted", lose_it_and_a_rank)
            trainer.step(mlp.compute)
            update = publisher.publish(trainer.shards(), version=trainer.steps)
            if me and trainer.steps == 3:
                barrier(trainer)
            if (me, trainer.steps) == (2, 3):
                die()
            try:
                outcomes[trainer.steps] = update.wait(60).delivered
            except PeerLost:
                outcomes[trainer.steps] = None
    return outcomes


def test_a_version_that_a_dead_rank_published_first_holds_nobody_up(spawn, url):
    model, seen = mlp.module(mlp.full_weights())[0].requires_grad_(False), []
    with Subscriber(url, model, group="gen") as subscriber:
        children = start_all(spawn, publish_as_some_miss_the_commit, url, (1, 2))
        while 5 not in seen:
            seen.append(subscriber.sync(timeout=60))
    assert seen == [1, 2, 4, 5]
    for child in children[:2]:
        assert child.recv() == {1: ["gen"], 2: ["gen"], 3: None, 4: ["gen"], 5: ["gen"]}
