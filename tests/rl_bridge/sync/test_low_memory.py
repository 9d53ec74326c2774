"""A publisher without a snapshot, and a subscriber without staging."""

import pytest
import torch

from rl_bridge.blocking import Publisher, Subscriber
from tests.procs import times_out_saying
from tests.rl_bridge.actors import blank, everyone, full, holds
from transport import PeerLost


@pytest.mark.parametrize("backend", ["shm", "tcp", "ucx"])
@pytest.mark.parametrize(("snapshot", "staging"), [(False, True), (True, False), (False, False)])
def test_each_mode_is_exact_with_casts_and_strides(url, backend, snapshot, staging):
    source = {"big": torch.randn(3000, 1500).t(), "flags": torch.rand(5) < 0.5, "steps": torch.tensor(3)}
    target = {
        "big": torch.zeros(1500, 6000).bfloat16()[:, ::2],
        "flags": torch.zeros(5).bool(),
        "steps": torch.tensor(0),
    }
    with (
        Subscriber(url, target, group="g", staging=staging) as subscriber,
        Publisher(url, backend=backend, snapshot=snapshot, dtype=torch.bfloat16) as publisher,
    ):
        for version in 1, 2:
            source["big"].neg_()
            update = publisher.publish(source, version=version)
            staged = subscriber.fetch(timeout=20)
            assert not torch.equal(target["big"], source["big"].bfloat16())
            staged.apply()
            assert update.wait(20).delivered == ["g"]
            assert all(torch.equal(target[name], source[name].to(target[name].dtype)) for name in target)


@pytest.mark.parametrize("change", [lambda t: t.data[-1].add_(1), lambda t: t.untyped_storage().resize_(0)])
def test_a_change_before_wait_returns_is_detected_and_not_shipped(url, change):
    source = full(1, 8)
    with Subscriber(url, blank(mib=8)) as subscriber, Publisher(url, snapshot=False) as publisher:
        update = publisher.publish(source, version=1)
        change(source["rows"])
        times_out_saying("changed", subscriber.sync)
        with pytest.raises(RuntimeError, match="leave them alone"):
            update.wait(20)
        assert (subscriber.weights["rows"].tensor == -1).all()
        publisher.publish(full(2, 8), version=2)
        assert (subscriber.sync(timeout=20), holds(subscriber.weights, 2, mib=8)) == (2, True)


def test_without_staging_a_failure_leaves_the_weights_unusable_until_a_full_sync(cluster):
    options = {"backend": "tcp", "mib": 32}
    (trainer,), (generator,) = cluster.trainers(**options), cluster.group("g", staging=False, **options)
    trainer.publish(1)
    generator.sync()
    trainer.publish(2)
    trainer.each_chunk("die", after=20)
    with pytest.raises(PeerLost, match="unusable"):
        generator.sync()
    assert (generator.get("version"), generator.get("usable"), generator.get("applied")) == (None, False, [1])
    cluster.trainers(**options)[0].publish(3)
    assert (generator.sync(), generator.holds(3), generator.get("usable")) == (3, True, True)


def test_without_staging_another_replica_finishes_what_a_dead_one_began(cluster):
    options = {"backend": "tcp", "mib": 48}
    trainers = cluster.trainers(2, replicated=True, **options)
    (generator,) = cluster.group("g", staging=False, **options)
    everyone(trainers, "publish", 1)
    trainers[0].each_chunk("die", after=10)
    assert (generator.sync(), generator.holds(1)) == (1, True)
