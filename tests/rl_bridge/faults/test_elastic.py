"""Groups that shrink and grow, as real processes."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist

from resilience import Dropped, GroupChanged
from rl_bridge import blocking
from tests.procs import until
from tests.rl_bridge.actors import LEASE, SHORT_LEASE, Generator, blank, everyone, full, generator_part, holds


def start(cluster, world_size, **options):
    """A trainer, and an elastic group that has applied version 1."""
    shared = {name: options[name] for name in ("backend", "mib") if name in options}
    (trainer,), ranks = cluster.trainers(**shared), cluster.group("g", world_size, elastic=True, **options)
    trainer.publish(1)
    assert everyone(ranks, "sync") == [1] * world_size
    trainer.wait()
    return trainer, ranks


def settle(ranks, version=1):
    """Sync until the group has just these ranks, and check their order and their bytes."""
    assert everyone(ranks, "sync_at", len(ranks), version) == [version] * len(ranks)
    assert everyone(ranks, "get", "rank") == list(range(len(ranks)))
    assert all(everyone(ranks, "holds", version))


def elements(rank, world_size):
    return {
        (name, int(value))
        for name, shard in generator_part(full(0), rank, world_size).items()
        for value in shard.tensor.flatten()
    }


@pytest.mark.parametrize("backend", ["shm", "tcp", "ucx"])
def test_survivors_fetch_only_what_they_lack_and_the_group_grows_back(cluster, backend):
    trainer, ranks = start(cluster, 4, backend=backend)
    before = [statistics.bytes_fetched for statistics in everyone(ranks, "statistics")]
    ranks.pop(1).kill()
    settle(ranks)
    for new, old in enumerate([0, 2, 3]):
        lacked = elements(new, 3) - elements(old, 4)
        assert ranks[new].statistics().bytes_fetched - before[old] == 4 * len(lacked)
    assert ranks[2].get("changes") == [(2, 3, 1, ranks[0].get("changes")[0][3])]
    assert "rank 1 of group 'g' has died" in ranks[0].get("changes")[0][3]
    trainer.publish(2)
    settle(ranks, 2)
    assert (trainer.wait().delivered, trainer.wait().dropped) == (["g"], {})
    ranks[1:1] = cluster.group("g", 4, ranks=[1], elastic=True, backend=backend)
    settle(ranks, 2)


def test_several_deaths_at_once_with_rank_0_among_them_and_the_trainer_gone(cluster):
    trainer, ranks = start(cluster, 5)
    everyone(cluster.group("replica", 2), "sync")
    trainer.wait(min_groups=2)
    for doomed in trainer, ranks[0], ranks[1], ranks[3]:
        doomed.kill()
    settle([ranks[2], ranks[4]])


@pytest.mark.parametrize("where", ["allocate", "apply"])
def test_a_second_death_during_the_reshard(cluster, where):
    _, ranks = start(cluster, 4)
    ranks[0].trap(where, "die")
    ranks[0].start("sync")
    ranks[3].kill()
    settle(ranks[1:3])


def test_ranks_left_on_two_versions_by_a_death_agree_again_without_the_trainer(cluster):
    trainer, ranks = start(cluster, 3)
    cluster.group("replica")[0].sync()
    trainer.wait(min_groups=2)
    trainer.publish(2)
    everyone(ranks, "fetch")
    ranks[0].apply()
    trainer.kill()
    ranks[2].kill()
    settle(ranks[:2], 1)  # nobody has all of version 2


def test_a_frozen_rank_is_fenced_and_what_was_staged_is_void(cluster):
    (trainer,), ranks = cluster.trainers(), cluster.group("g", 3, [1, 2], elastic=True)
    ranks[:0] = cluster.group("g", 3, [0], elastic=True, lease=SHORT_LEASE)
    trainer.publish(1)
    settle(ranks)
    trainer.publish(2)
    everyone(ranks, "fetch")
    ranks[0].freeze()
    until(lambda: ranks[1].get("changes"))
    with pytest.raises(GroupChanged, match="silent"):
        ranks[1].apply()
    settle(ranks[1:], 2)
    ranks[0].thaw()
    with pytest.raises(GroupChanged):
        ranks[0].apply()
    assert (ranks[0].holds(1), ranks[0].get("usable")) == (True, False)
    settle(ranks, 2)


def test_a_spare_of_the_same_domain_takes_the_seat(cluster):
    _, ranks = start(cluster, 2, domain="rack-1")
    far, near = (
        cluster.enter(Generator, [None], group="g", elastic=True, domain=d)[0] for d in ("rack-2", "rack-1")
    )
    with pytest.raises(TimeoutError, match="spare"):
        near.sync(timeout=0.1)
    ranks[0].kill()
    assert everyone([near, ranks[1]], "sync") == [1, 1]
    settle([near, ranks[1]])
    assert far.get("rank") is None


def test_below_min_world_size_the_group_waits_for_a_replacement(cluster):
    trainer, ranks = start(cluster, 3, min_world_size=2)
    trainer.publish(2)
    ranks[1].kill()
    ranks[2].kill()
    assert "has died" in trainer.wait().dropped["g"]
    until(lambda: any(size == 1 for _, size, *_ in ranks[0].get("changes")))
    with pytest.raises(TimeoutError, match="min_world_size=2"):
        ranks[0].sync(timeout=0.2)
    settle([ranks[0], *cluster.group("g", 3, ranks=[2], elastic=True, min_world_size=2)], 2)


def test_a_shard_that_would_not_fit_drops_the_group_with_that_reason(cluster):
    trainer, ranks = start(cluster, 2, mib=2, memory_limit=3 << 19)
    ranks[0].trap("allocate", "die")  # it must not get that far
    ranks[1].kill()
    with pytest.raises(Dropped, match="does not fit in memory_limit"):
        ranks[0].sync()
    trainer.publish(2)
    assert "does not fit" in trainer.wait().dropped["g"]


def test_a_planned_exit_hands_over_bytes_that_nobody_else_has(cluster):
    trainer, ranks = start(cluster, 3)
    trainer.kill()
    ranks.pop(0).close()
    settle(ranks)


def test_an_excluded_rank_is_told_and_the_rest_go_on(cluster):
    _, ranks = start(cluster, 3)
    with blocking.Job(cluster.url) as job:
        job.exclude("g", 1, reason="ECC errors")
    with pytest.raises(Dropped, match="ECC errors"):
        ranks.pop(1).sync()
    settle(ranks)


def test_an_error_in_the_weights_function_reaches_every_rank(cluster):
    _, ranks = start(cluster, 3)
    ranks[1].trap("allocate", "no memory for the cache")
    ranks[2].kill()
    for rank in ranks[:2]:
        with pytest.raises(RuntimeError, match="no memory for the cache"):
            rank.sync()
    assert all(everyone(ranks[:2], "holds", 1))


def serve_in_lockstep(parent, url, rank, lease=LEASE):
    """A decode loop: poll, then an all-reduce that shows whether all ranks have one version."""
    groups = {}

    def weights(view):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = datetime.timedelta(seconds=60)
        made = blank(view.rank, view.world_size)
        groups[id(made)] = (
            view.epoch,
            dist.ProcessGroupGloo(view.store, view.rank, view.world_size, options),
            made,
        )
        return made

    epoch = [0]
    options = {"group": "g", "rank": rank, "world_size": 3, "lease": lease}
    with blocking.Subscriber(
        url, weights, on_group_change=lambda v: epoch.append(v.epoch), **options
    ) as subscriber:
        state = None
        while True:
            try:
                if staged := subscriber.poll():
                    staged.apply()
            except GroupChanged:
                continue
            if subscriber.version is None or groups[id(subscriber.weights)][0] < epoch[-1]:
                time.sleep(0.002)
                continue
            mine, group, _ = groups[id(subscriber.weights)]
            total = torch.tensor([subscriber.version])
            work = group.allreduce([total])
            while not work.is_completed() and epoch[-1] <= mine:  # this is where a survivor is stuck
                time.sleep(0.001)
            try:
                if not (work.is_completed() and work.wait()):
                    continue
            except RuntimeError:
                continue
            assert total == subscriber.version * subscriber.world_size
            assert holds(subscriber.weights, subscriber.version, subscriber.rank, subscriber.world_size)
            if state != (state := (subscriber.world_size, subscriber.version)):
                parent.send(state)


def test_a_lockstep_loop_with_its_own_all_reduce_serves_through_a_freeze_and_a_replacement(url, spawn):
    def reach(children, state):
        for child in children:
            while child.recv() != state:
                pass

    ranks = [spawn(serve_in_lockstep, url, rank, LEASE if rank else SHORT_LEASE) for rank in range(3)]
    with blocking.Publisher(url, linger=0) as publisher:
        publisher.publish(full(1), version=1)
        reach(ranks, (3, 1))
        ranks[0].freeze()
        reach(ranks[1:], (2, 1))
        ranks[0] = spawn(serve_in_lockstep, url, 0)
        for version in range(2, 30):
            publisher.publish(full(version), version=version)
            time.sleep(0.01)
        reach(ranks, (3, 29))
