"""Fixed groups and trainers that die, freeze, lag and fail, as real processes."""

import contextlib
import time

import pytest
import torch

from resilience import Dropped, GroupChanged
from rl_bridge import blocking
from tests.procs import times_out_saying, until
from tests.rl_bridge.actors import LEASE, MIB, SHORT_LEASE, blank, everyone, full, holds
from transport import PeerLost
from transport._link.wire import Service
from transport._runtime import inject


@pytest.mark.parametrize("when", ["between", "during"])
def test_one_of_three_generators_is_killed_and_the_report_names_it(cluster, when):
    options = {"backend": "tcp", "mib": 12}
    (trainer,) = cluster.trainers(**options)
    a, b, doomed = (cluster.group(name, **options)[0] for name in ("a", "b", "doomed"))
    trainer.publish(1)
    assert everyone([a, b, doomed], "sync") == [1, 1, 1]
    assert trainer.wait().delivered == ["a", "b", "doomed"]
    if when == "between":
        doomed.kill()
        with blocking.Job(cluster.url) as job:
            until(lambda: len(job.members()) == 3)
    else:
        doomed.each_chunk("die", after=3)
        doomed.start("sync")
    trainer.publish(2)
    assert everyone([a, b], "sync") == [2, 2]
    report = trainer.wait(20)
    assert (report.delivered, list(report.dropped)) == (["a", "b"], ["doomed"])
    assert "died" in report.dropped["doomed"]
    assert everyone([a, b], "holds", 2) == [True, True]
    trainer.publish(3)
    everyone([a, b], "sync")
    assert trainer.wait().dropped == {}


def test_a_failed_apply_is_in_the_report_the_group_is_told_and_the_next_version_works(cluster):
    (trainer,), ranks = cluster.trainers(), cluster.group("g", 2)
    trainer.publish(1)
    everyone(ranks, "sync")
    ranks[1].trap("apply", "the prompt cache is stuck")
    trainer.publish(2)
    assert ranks[0].sync() == 2
    with pytest.raises(RuntimeError, match="the prompt cache is stuck"):
        ranks[1].sync()
    assert "the prompt cache is stuck" in trainer.wait().dropped["g"]
    until(lambda: everyone(ranks, "get", "usable") == [False, False])
    trainer.publish(3)
    assert everyone(ranks, "sync") == [3, 3]
    assert everyone(ranks, "holds", 3) == everyone(ranks, "get", "usable") == [True, True]
    assert trainer.wait().delivered == ["g"]
    assert ranks[1].get("applied") == [1, 3]


def test_only_the_frozen_generator_is_dropped_and_it_is_told_when_it_wakes(cluster):
    options = {"backend": "tcp", "mib": 16}
    (trainer,) = cluster.trainers(**options)
    frozen, slow = (cluster.group(name, lease=SHORT_LEASE, **options)[0] for name in ("frozen", "slow"))
    frozen.each_chunk("freeze", after=2)
    slow.each_chunk("slow", seconds=0.3)  # longer than the lease in all
    trainer.publish(1)
    frozen.start("sync")
    slow.start("sync")
    report = trainer.wait()
    assert (report.delivered, list(report.dropped)) == (["slow"], ["frozen"])
    assert (slow.result(), slow.holds(1)) == (1, True)
    trainer.close()
    slow.each_chunk("slow", seconds=0)
    frozen.thaw()
    assert (frozen.result(), frozen.holds(1)) == (
        1,
        True,
    )  # it has joined again, and the slow one has served it


def test_ranks_that_were_dropped_in_a_stall_of_almost_a_lease_apply_nothing(cluster):
    """A lease can end that soon. On waking, the call races the news, so there are several."""
    (trainer,) = cluster.trainers()
    generators = [cluster.group(name, lease=2)[0] for name in "abcd"]
    trainer.publish(1)
    everyone(generators, "fetch")
    for generator in generators:
        generator.freeze()
        generator.start("apply")
    frozen = time.monotonic()
    with blocking.Job(cluster.url) as job:
        for name in "abcd":
            job.exclude(group=name)
    time.sleep(max(0, frozen + 1.61 - time.monotonic()))
    for generator in generators:
        generator.thaw()
    for generator in generators:
        with pytest.raises(Dropped):
            generator.result()


def test_closing_does_not_outlast_a_frozen_generator(cluster):
    (trainer,), (generator,) = cluster.trainers(linger=600), cluster.group("g", lease=SHORT_LEASE)
    generator.freeze()
    trainer.publish(1)
    trainer.close()  # the harness gives up long before the linger
    generator.thaw()
    with pytest.raises(TimeoutError):
        generator.sync(timeout=0.5)


@pytest.mark.parametrize("fault", ["die", "freeze"])
def test_a_trainer_lost_half_way_leaves_the_old_version_and_its_successor_is_followed(cluster, fault):
    options = {"backend": "tcp", "mib": 16}
    lease = SHORT_LEASE if fault == "freeze" else LEASE  # of both ends of the link that is lost
    trainers = cluster.trainers(2, [0], **options) + cluster.trainers(2, [1], lease=lease, **options)
    (generator,) = cluster.group("g", lease=lease, **options)
    everyone(trainers, "publish", 5)
    generator.sync()
    trainers[1].each_chunk(fault, after=4)
    everyone(trainers, "publish", 6)

    def report():
        with pytest.raises(TimeoutError):
            generator.sync(timeout=0.3)
        with contextlib.suppress(TimeoutError):
            return trainers[0].wait(0.01)

    assert "trainer rank 1" in until(report).dropped["g"]
    times_out_saying("version 6", generator.sync)
    assert (generator.get("version"), generator.holds(5), generator.get("applied")) == (5, True, [5])
    for trainer in trainers:
        trainer.kill()
    everyone(cluster.trainers(3, salt=1, **options), "publish", 2)
    assert (generator.sync(), generator.holds(2, salt=1)) == (2, True)


def test_a_cut_link_is_made_again_and_the_weights_wait_for_the_whole_version(cluster):
    options = {"backend": "tcp", "mib": 16}
    (trainer,), (generator,) = cluster.trainers(**options), cluster.group("g", **options)
    trainer.publish(1)
    generator.sync()
    trainer.each_chunk("cut", after=8)
    trainer.publish(2)
    assert generator.fetch() == 2
    trainer.midway()
    assert (generator.get("version"), generator.holds(1)) == (1, True)
    assert (generator.apply(), generator.holds(2)) == (2, True)
    assert trainer.wait().delivered == ["g"]


def test_a_cut_while_a_link_opens_is_tried_again_and_not_blamed_on_the_backend(url):
    cuts = [PeerLost("reset by the test")] * 3

    def cut(service):
        if service is Service.STREAM and cuts:
            raise cuts.pop()

    with (
        inject("link.dialing", cut),
        blocking.Subscriber(url, blank(), backend="tcp") as subscriber,
        blocking.Publisher(url) as publisher,
    ):
        publisher.publish(full(1), version=1)
        assert (subscriber.sync(timeout=20), holds(subscriber.weights, 1), cuts) == (1, True, [])


@pytest.mark.parametrize("other", ["replica", "generator"])
def test_when_a_source_dies_only_the_missing_pieces_come_from_another_holder(cluster, other):
    options = {"backend": "tcp", "mib": 64}
    trainers = cluster.trainers(2 if other == "replica" else 1, replicated=True, **options)
    everyone(trainers, "publish", 1)
    if other == "generator":
        everyone(cluster.group("early", 2, **options), "sync")
        trainers[0].wait()
    (generator,) = cluster.group("g", **options)
    trainers[0].each_chunk("die", after=24)
    assert (generator.sync(), generator.holds(1)) == (1, True)
    trainers[0].midway()
    total = sum(tensor.nbytes for tensor in full(1, 64).values())
    assert generator.statistics().bytes_fetched == total
    if other == "replica":
        assert trainers[1].statistics().bytes_sent <= total - 8 * MIB


def test_a_version_that_cannot_be_completed_is_never_applied_and_wait_says_so(cluster):
    trainers, (generator,) = cluster.trainers(2), cluster.group("g")
    everyone(trainers, "publish", 1)
    generator.sync()
    trainers[0].publish(2)
    trainers[1].kill()
    with pytest.raises(PeerLost, match="trainer rank 1 has died"):
        trainers[0].wait()
    for version in range(3, 9):
        trainers[0].publish(version)  # the dead rank is not waited for
    with pytest.raises(TimeoutError):
        generator.sync(timeout=0.3)
    assert generator.holds(1)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_apply_needs_no_peer(cluster, backend):
    (trainer,), (generator,) = cluster.trainers(backend=backend), cluster.group("g")
    trainer.publish(1)
    generator.fetch()
    trainer.kill()
    assert (generator.apply(), generator.holds(1)) == (1, True)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_the_trainer_may_change_its_weights_at_once(url, cluster, backend):
    (generator,) = cluster.group("g", mib=4, backend=backend)
    generator.each_chunk("slow", seconds=0.05)
    weights = full(1, 4)
    with blocking.Publisher(url) as publisher:
        generator.start("sync")
        publisher.publish(weights, version=1)
        for tensor in weights.values():
            tensor.fill_(2)
        assert (generator.result(), generator.holds(1)) == (1, True)


@pytest.mark.parametrize("max_snapshots", [2, 3])
def test_a_mapped_snapshot_is_never_overwritten_and_pins_nothing(url, max_snapshots):
    with (
        blocking.Subscriber(url, blank(), backend="shm") as delayed,
        blocking.Subscriber(url, blank(), backend="shm") as prompt,
        blocking.Publisher(url, max_snapshots=max_snapshots) as publisher,
    ):
        publisher.publish(full(1), version=1)
        staged = delayed.fetch(timeout=10)
        assert prompt.sync(timeout=10) == 1
        for version in range(2, 9):
            publisher.publish(full(version), version=version)
            assert (prompt.sync(timeout=10), holds(prompt.weights, version)) == (version, True)
            assert len(publisher._inner._front.core.snapshots.all) <= max_snapshots
        assert (staged.apply(), holds(delayed.weights, 1)) == (1, True)
        assert (delayed.sync(timeout=10), holds(delayed.weights, 8)) == (8, True)


def test_a_snapshot_stays_whole_for_a_reader_whose_link_is_gone(url):
    with blocking.Subscriber(url, blank(), backend="shm") as subscriber, blocking.Publisher(url) as publisher:
        publisher.publish(full(1), version=1)
        staged = subscriber.fetch(timeout=10)
        front = publisher._inner._front
        for reader in list(front.core.serving.readers):
            front.soon(reader.link.interrupt)
        until(lambda: not publisher.statistics().peers)
        for version in range(2, 7):
            publisher.publish(full(version), version=version)
        assert (staged.apply(), holds(subscriber.weights, 1)) == (1, True)


@pytest.mark.parametrize(("max_snapshots", "first"), [(3, 1), (2, 5)])
def test_a_slow_fetch_finishes_if_there_is_room_and_is_let_go_if_not(cluster, tmp_path, max_snapshots, first):
    options = {"backend": "tcp", "mib": 4}
    (trainer,), (slow,) = (
        cluster.trainers(max_snapshots=max_snapshots, **options),
        cluster.group("g", **options),
    )
    slow.each_chunk("slow", until_exists=tmp_path / "go")
    trainer.publish(1)
    slow.start("sync")
    slow.midway()
    for version in range(2, 6):
        trainer.publish(version)
    with blocking.Job(cluster.url) as job:
        until(lambda: job.members()[0].version == 5)
    (tmp_path / "go").touch()
    assert (slow.result(), slow.holds(first)) == (first, True)


def test_a_rank_that_stays_slow_is_dropped_by_the_policy(cluster):
    options = {"backend": "tcp", "mib": 8}
    (trainer,) = cluster.trainers(min_rate=16 * MIB, lease=SHORT_LEASE, **options)  # a read gets that on top
    slow, quick = (cluster.group(name, **options)[0] for name in ("slow", "quick"))
    slow.each_chunk("slow", seconds=1)
    trainer.publish(1)
    slow.start("sync")
    slow.midway()  # or it might read from the quick one, which has no policy
    assert quick.sync() == 1
    report = trainer.wait()
    assert (report.delivered, "min_rate" in report.dropped["slow"]) == (["quick"], True)
    with pytest.raises(Dropped, match="min_rate"):
        slow.result()
    rates = {peer.peer: peer.rate for peer in trainer.statistics().peers}
    assert rates["rank 0 of group 'quick'"] > 0


@pytest.mark.parametrize("where", ["publisher", "wait"])
def test_a_group_that_never_applies_is_dropped_by_apply_timeout(url, where):
    option = {"apply_timeout": 0.3}
    with (
        blocking.Subscriber(url, {"w": torch.zeros(1)}, group="idle") as idle,
        blocking.Publisher(url, **(option if where == "publisher" else {})) as publisher,
    ):
        update = publisher.publish({"w": torch.ones(1)}, version=1)
        assert "apply_timeout" in update.wait(10, **(option if where == "wait" else {})).dropped["idle"]
        with pytest.raises(Dropped, match="apply_timeout"):
            idle.sync(timeout=10)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_fixed_group_is_set_aside_until_its_rank_returns(cluster, lost):
    (trainer,), ranks = cluster.trainers(), cluster.group("g", 2)
    survivor = ranks[1 - lost]
    trainer.publish(1)
    everyone(ranks, "sync")
    trainer.publish(2)
    everyone(ranks, "fetch")
    ranks[lost].kill()
    assert f"rank {lost} of group 'g' has died" in trainer.wait().dropped["g"]
    until(lambda: survivor.get("changes"))
    with pytest.raises(GroupChanged):
        survivor.apply()
    with pytest.raises(TimeoutError, match="set aside"):
        survivor.sync(timeout=0.2)
    assert (survivor.holds(1), survivor.get("usable")) == (True, False)
    (ranks[lost],) = cluster.group("g", 2, ranks=[lost])
    assert everyone(ranks, "sync") == [2, 2]
    assert everyone(ranks, "holds", 2) == everyone(ranks, "get", "usable") == [True, True]


def test_a_replacement_waits_out_a_frozen_twin(cluster):
    (old,), (generator,) = cluster.trainers(lease=SHORT_LEASE), cluster.group("g")
    old.publish(8)
    generator.sync()
    old.freeze()
    (new,) = cluster.trainers(salt=1, lease=SHORT_LEASE)
    new.publish(1)
    old.thaw()
    with pytest.raises(Dropped):
        old.publish(9)
    assert (generator.sync(), generator.holds(1, salt=1)) == (1, True)


def test_weights_that_were_changed_locally_are_never_passed_on(cluster):
    (trainer,), (changed,) = cluster.trainers(), cluster.group("changed")
    trainer.publish(1)
    changed.sync()
    changed.corrupt()
    trainer.close()
    (late,) = cluster.group("late")
    times_out_saying("changed", late.sync)
