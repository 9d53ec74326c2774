"""Which version a subscriber gets, and when: runs, late joiners, polling, waiting and leaving."""

import asyncio
import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest

import rl_bridge
import transport
from resilience import GroupChanged, RunFinished
from rl_bridge.blocking import Publisher, Subscriber
from tests.procs import times_out_saying, until
from tests.rl_bridge.actors import blank, full, holds, trainer_part
from transport._runtime import inject


@contextlib.contextmanager
def trainers(url, count, **options):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Publisher(url, rank=r, world_size=count, **options)) for r in range(count)]


@contextlib.contextmanager
def group(url, count, name="g", **options):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Subscriber(url, blank(r, count), group=name, rank=r, world_size=count, **options)
            )
            for r in range(count)
        ]


def publish(publishers, version, salt=0):
    tensors = full(version, salt=salt)
    return [p.publish(trainer_part(tensors, p.rank, p.world_size), version=version) for p in publishers][-1]


def exact(subscribers, version, salt=0):
    return all(
        s.version == version and holds(s.weights, version, s.rank, s.world_size, salt=salt)
        for s in subscribers
    )


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_the_async_classes(anyio_backend):
    weights, seen = blank(), []

    async def hook(version):
        await anyio.sleep(0)
        seen.append(version)

    async with (
        rl_bridge.Coordinator() as coordinator,
        rl_bridge.Subscriber(coordinator.url, weights, group="g", on_apply=hook) as subscriber,
        rl_bridge.Publisher(coordinator.url) as publisher,
    ):
        with anyio.move_on_after(0.05):
            await subscriber.sync()
        update = await publisher.publish(full(1), version=1)
        staged = await subscriber.fetch()
        assert (staged.version, subscriber.version, holds(weights, 1)) == (1, None, False)
        await staged.apply()
        assert holds(weights, 1)
        report = await update.wait(timeout=10)
    assert (report.delivered, report.dropped, seen) == (["g"], {}, [1])
    assert report.bytes_sent == sum(tensor.nbytes for tensor in full(1).values())


@pytest.mark.anyio
async def test_a_trainer_that_blocks_its_loop_for_longer_than_the_lease_stays_and_delivers(url, cluster):
    (generator,) = cluster.group("g", backend="tcp")
    async with rl_bridge.Publisher(url, lease=1) as publisher:
        update = await publisher.publish(full(1), version=1)
        blocked_until = time.monotonic() + 1.5
        while time.monotonic() < blocked_until:
            pass
        assert generator.sync() == 1  # the loop still has not run
        assert generator.holds(1)
        assert (await update.wait(10)).delivered == ["g"]


@pytest.mark.anyio
@pytest.mark.parametrize("native", [False, True])
async def test_an_apply_that_has_begun_ends_whole_when_cancelled(url, native):
    weights, seen, began = blank(), [], threading.Event()
    async with (
        rl_bridge.Subscriber(url, weights, on_apply=seen.append) as subscriber,
        rl_bridge.Publisher(url) as publisher,
    ):
        update = await publisher.publish(full(1), version=1)
        staged = await subscriber.fetch()
        scope = anyio.CancelScope()

        async def apply():
            with scope:
                await staged.apply()

        with inject("copies.starting", lambda: (began.set(), time.sleep(0.2))):
            task = asyncio.create_task(apply())
            await asyncio.to_thread(began.wait)
            (task if native else scope).cancel()
            await asyncio.wait([task])
        assert (holds(weights, 1), seen, subscriber.version) == (True, [1], 1)
        assert (await update.wait(10)).delivered == [subscriber.group]


def test_sync_takes_the_newest_complete_version(url):
    with group(url, 2) as ranks, trainers(url, 2) as both:
        for first in range(0, 40, 4):
            for version in first + 1, first + 2, first + 3:
                publish(both, version)
            assert [s.sync(timeout=10) for s in ranks] == [first + 3] * 2
        publish(both, 41)
        publish(both[:1], 42)
        assert [s.sync(timeout=10) for s in ranks] == [41, 41]
        times_out_saying("newest complete version is 41", ranks[0].sync)
        assert exact(ranks, 41)
        publish(both[1:], 42)
        assert [s.sync(timeout=10) for s in ranks] == [42, 42]
        assert exact(ranks, 42)


def test_min_version_waits_for_it_or_returns_at_once(url):
    seen = []
    with group(url, 2, on_apply=seen.append) as ranks, trainers(url, 1) as one, ThreadPoolExecutor() as pool:
        publish(one, 1)
        waiting = [pool.submit(s.sync, min_version=3, timeout=10) for s in ranks]
        publish(one, 2)
        time.sleep(0.1)
        assert seen == []
        publish(one, 3)
        assert [future.result() for future in waiting] == [3, 3]
        assert [s.sync(min_version=2, timeout=10) for s in ranks * 2] == [3] * 4
        assert ranks[0].fetch(min_version=3, timeout=10).apply() == 3
    assert seen == [3, 3]


def test_ranks_may_join_in_any_order_and_publish_before_the_others_have(url):
    with (
        Publisher(url, rank=1, world_size=2) as second,
        Subscriber(url, blank(1, 2), group="g", rank=1, world_size=2) as b,
    ):
        update = publish([second], 1)
        with pytest.raises(TimeoutError, match=r"lacks rank \[0\]"):
            b.sync(timeout=0.1)
        with (
            Publisher(url, world_size=2) as first,
            Subscriber(url, blank(0, 2), group="g", world_size=2) as a,
        ):
            publish([first], 1)
            assert [a.sync(timeout=10), b.sync(timeout=10)] == [1, 1]
            assert exact([a, b], 1)
            assert update.wait(10).delivered == ["g"]


def test_a_discarded_version_leaves_the_weights_and_can_be_fetched_again(url):
    with group(url, 1) as (subscriber,), trainers(url, 1) as one:
        publish(one, 1)
        staged = subscriber.fetch(timeout=10)
        staged.discard()
        with pytest.raises(RuntimeError, match="discarded"):
            staged.apply()
        assert subscriber.version is None
        assert subscriber.sync(min_version=1, timeout=10) == 1
        assert exact([subscriber], 1)


def test_the_nth_poll_gives_the_same_answer_on_every_rank(url):
    def decode(subscriber, pause):
        answers = {}
        for call in range(1 << 30):
            if staged := subscriber.poll():
                answers[call] = staged.apply()
                assert exact([subscriber], staged.version)
                if staged.version == 25:
                    return answers
            time.sleep(pause)
            if call % 3 == 0:
                step.wait(20)
        return None

    step = threading.Barrier(3)
    with group(url, 3) as ranks, trainers(url, 2) as both, ThreadPoolExecutor() as pool:
        loops = [pool.submit(decode, s, pause) for s, pause in zip(ranks, (0, 0.0005, 0.002), strict=True)]
        for version in range(1, 26):
            update = publish(both, version)
            if version % 5 == 0:
                update.wait(20)
        answers = [loop.result(20) for loop in loops]
    assert answers[0] == answers[1] == answers[2]
    assert {5, 10, 15, 20, 25} <= set(answers[0].values())


def test_a_trainer_that_never_pauses_does_not_starve_its_readers(url, cluster):
    ranks = cluster.group("g", 2)
    with trainers(url, 2) as both:
        for rank in ranks:
            rank.start("sync")
        version = 0
        while not all(rank.child._pipe.poll() for rank in ranks):
            publish(both, version := version + 1)
        (got,) = {rank.result() for rank in ranks}
        assert all(rank.holds(got) for rank in ranks)


def test_a_rank_waits_only_for_ranks_that_lag_behind_it(url):
    with trainers(url, 2, max_snapshots=2) as (ahead, behind):
        publish([ahead, behind], 1)
        publish([ahead], 2)
        with pytest.raises(TimeoutError, match="other trainer ranks"):
            ahead.publish(full(3), version=3, timeout=0.2)
        publish([behind], 3)  # it skips 2, which can now never be complete
        publish([ahead], 3)
        with group(url, 1) as ranks:
            assert ranks[0].sync(timeout=10) == 3
            assert exact(ranks, 3)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_leaving_cleanly_loses_no_version_and_finish_is_told(url, backend):
    with group(url, 2) as ranks:
        with trainers(url, 2, backend=backend) as both:
            publish(both, 1)
            publish(both, 2)
            for publisher in both:
                publisher.finish()
        assert [s.sync(timeout=10) for s in ranks] == [2, 2]
        assert exact(ranks, 2)
        for subscriber in ranks * 2:
            with pytest.raises(RunFinished):
                subscriber.sync(timeout=10)
        with group(url, 3, "late") as late:  # served by the other group
            assert [s.sync(timeout=10) for s in late] == [2, 2, 2]
            assert exact(late, 2)


def test_polling_is_told_of_the_finish(url):
    with group(url, 1) as (subscriber,), trainers(url, 1) as one:
        publish(one, 1)
        one[0].finish()
        assert until(subscriber.poll).apply() == 1
        with pytest.raises(RunFinished):
            until(subscriber.poll)


def test_leaving_on_an_exception_delivers_nothing(url):
    with group(url, 1) as (subscriber,):
        with contextlib.suppress(KeyError), trainers(url, 1) as one:
            publish(one, 1)
            raise KeyError
        with pytest.raises(TimeoutError):
            subscriber.sync(timeout=0.3)
        assert subscriber.statistics().bytes_fetched == 0


def test_a_restarted_trainer_is_followed_back_in_version_and_to_another_world_size(url):
    with group(url, 2) as ranks:
        for salt, (world_size, version) in enumerate([(2, 10), (3, 3), (1, 3), (2, 0)]):
            with trainers(url, world_size) as run:
                update = publish(run, version, salt)
                assert [s.sync(min_version=0, timeout=10) for s in ranks] == [version] * 2
                assert exact(ranks, version, salt)
                assert update.wait(10).delivered == ["g"]


@pytest.mark.parametrize("restarted", [0, 1])
def test_a_survivors_half_version_is_never_joined_to_a_restarted_ranks(url, restarted):
    with group(url, 1) as ranks, Publisher(url, rank=1 - restarted, world_size=2) as survivor:
        with Publisher(url, rank=restarted, world_size=2) as old:
            publish([survivor, old], 1)
            assert ranks[0].sync(timeout=10) == 1
            half = publish([survivor], 2)
        with pytest.raises(transport.PeerLost, match=f"trainer rank {restarted} left"):
            half.wait(10)
        with Publisher(url, rank=restarted, world_size=2) as new:
            publish([new], 2, salt=1)
            with pytest.raises(TimeoutError):
                ranks[0].sync(timeout=0.3)
            publish([survivor], 2, salt=1)
            assert ranks[0].sync(timeout=10) == 2
            assert exact(ranks, 2, salt=1)


def test_ranks_that_restart_one_by_one_make_one_new_run(url):
    with group(url, 1) as ranks, contextlib.ExitStack() as second:
        old = second.enter_context(Publisher(url, rank=1, world_size=2))
        with Publisher(url, rank=0, world_size=2) as first:
            publish([first, old], 9)
            assert ranks[0].sync(timeout=10) == 9
        with Publisher(url, rank=0, world_size=2) as first:
            update = publish([first], 1, salt=1)
            second.close()
            with Publisher(url, rank=1, world_size=2) as new:
                publish([new], 1, salt=1)
                assert ranks[0].sync(timeout=10) == 1
                assert exact(ranks, 1, salt=1)
                assert update.wait(10).delivered == ["g"]


def test_a_rank_that_has_outlasted_one_run_breaks_the_next_like_any_other(url):
    with group(url, 1) as (subscriber,), contextlib.ExitStack() as second:
        old = second.enter_context(Publisher(url, rank=1, world_size=2))
        with Publisher(url, rank=0, world_size=2) as first:
            publish([first, old], 9)
            assert subscriber.sync(timeout=10) == 9
        with Publisher(url, rank=0, world_size=2, linger=0) as first, rl_bridge.blocking.Job(url) as job:
            until(lambda: {member.state for member in job.members()} == {"active"})
            publish([first, old], 1, salt=1)
            assert subscriber.sync(timeout=10) == 1
            second.close()
            for version in range(2, 7):  # more than it has snapshots for
                update = first.publish(trainer_part(full(version), 0, 2), version, timeout=10)
            with pytest.raises(transport.PeerLost, match="publish again"):
                update.wait(10)


def test_what_was_staged_from_a_superseded_run_is_not_applied(url):
    with group(url, 1) as (subscriber,):
        with trainers(url, 1) as run:
            publish(run, 7)
            staged = subscriber.fetch(timeout=10)
        with trainers(url, 1) as run, rl_bridge.blocking.Job(url) as job:
            publish(run, 2, salt=1)
            until(lambda: job.members()[0].version == 2)
            with pytest.raises(GroupChanged, match="restarted"):
                staged.apply()
            assert subscriber.sync(timeout=10) == 2
            assert exact([subscriber], 2, salt=1)


def test_reconfiguring_goes_on_with_the_run(url):
    with group(url, 2) as ranks, trainers(url, 3, lease=600) as three:  # nobody may wait for a lease
        publish(three, 1)
        assert [s.sync(timeout=10) for s in ranks] == [1, 1]
        publish(three[1:], 2)
        three[0].__exit__(KeyError, KeyError(), None)
        for rank, publisher in enumerate(three[1:]):
            publisher.reconfigure(rank=rank, world_size=2)
        with pytest.raises(ValueError, match="must rise"):
            publish(three[1:], 1)
        publish(three[1:], 2, salt=1)
        assert [s.sync(timeout=10) for s in ranks] == [2, 2]
        assert exact(ranks, 2, salt=1)
        with Publisher(url, rank=2, world_size=3) as replacement:
            for rank, publisher in enumerate(three[1:]):
                publisher.reconfigure(rank=rank, world_size=3)
            update = publish([replacement, *three[1:]], 3)
            assert [s.sync(timeout=10) for s in ranks] == [3, 3]
            assert exact(ranks, 3)
            assert update.wait(10).delivered == ["g"]


def test_wait_names_late_groups_and_counts_late_joiners(url):
    with group(url, 1, "quick") as (quick,), group(url, 1, "idle") as (idle,), trainers(url, 1) as one:
        update = publish(one, 1)
        quick.sync(timeout=10)
        times_out_saying(r"late: 'idle' \(", update.wait)
        publish(one, 2)
        idle.sync(timeout=10)
        assert update.wait(10).delivered == ["idle", "quick"]
        with pytest.raises(TimeoutError, match="min_groups=3"):
            update.wait(0.1, min_groups=3)
        with group(url, 1, "late") as (late,):
            late.sync(timeout=10)
        assert update.wait(10, min_groups=3).delivered == ["idle", "late", "quick"]


def test_wait_for_counts_groups_and_bounds_their_lag(url):
    with trainers(url, 1) as one:
        with pytest.raises(TimeoutError, match="0 of 1 groups"):
            one[0].wait_for(1, timeout=0.1)
        with group(url, 1) as (subscriber,):
            publish(one, 1)
            assert one[0].wait_for(1, max_lag=1, timeout=10) == ["g"]
            publish(one, 2)
            with pytest.raises(TimeoutError, match="behind: 'g'"):
                one[0].wait_for(max_lag=1, timeout=0.1)
            subscriber.sync(timeout=10)
            assert one[0].wait_for(max_lag=0, timeout=10) == ["g"]


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_threads_descriptors_and_mappings_stay_flat(url, backend):
    def used():
        gc.collect()
        process = psutil.Process()
        return process.num_fds(), sum("memfd:rl-bridge" in m.path for m in process.memory_maps(grouped=False))

    def rounds(versions):
        for version in versions:
            with group(url, 2, f"visitor-{version}") as visitors:
                publish(both, version)
                assert [s.sync(timeout=10) for s in ranks + visitors] == [version] * 4

    before = used()
    with group(url, 2) as ranks, trainers(url, 2, backend=backend) as both:
        rounds(range(5))
        fds, mappings = used()
        threads = threading.active_count()
        rounds(range(5, 25))
        until(
            lambda: (now := used())[0] <= fds + 12 and now[1] <= mappings + 6
        )  # a third snapshot may come and go
        assert (
            threading.active_count() < threads + 20
        )  # a pool grows with the load, and a leak with each round
    until(lambda: used() <= before)
