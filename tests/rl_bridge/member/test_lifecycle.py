"""Entering, leaving, interruptions, and hooks that misbehave."""

import asyncio
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rl_bridge
from resilience._membership import JobService
from resilience._membership.team import _Join
from rl_bridge.blocking import Coordinator, Publisher, Subscriber
from tests.etcd import free_address
from tests.fault_points import once
from tests.procs import until
from tests.rl_bridge.actors import blank, full, holds, trainer_part
from transport import PeerLost
from transport._link.connection import Connection
from transport._runtime import inject
from transport._runtime.io_thread import IoThread


def test_the_timeout_of_publish_is_for_waiting_and_not_for_the_copy(url):
    with Publisher(url) as publisher, Subscriber(url, blank()) as subscriber:
        publisher.publish(full(1), version=1, timeout=0)
        assert (subscriber.sync(timeout=10), holds(subscriber.weights, 1)) == (1, True)


def test_a_subscriber_that_leaves_a_version_unapplied_leaves_at_once(url):
    with Publisher(url) as publisher, ThreadPoolExecutor() as pool:
        subscriber = Subscriber(url, blank(), group="g", lease=20).__enter__()
        first = publisher.publish(full(1), version=1)
        subscriber.sync(timeout=10)
        second = publisher.publish(full(2), version=2)
        subscriber.fetch(timeout=10)
        pool.submit(subscriber.__exit__, None, None, None).result(10)
        assert (first.wait(10).delivered, list(second.wait(10).dropped)) == (["g"], ["g"])


@pytest.mark.parametrize("then", ["apply", "leave"])
def test_a_publisher_stays_for_a_generator_that_reads_only_when_it_applies(url, then):
    with ThreadPoolExecutor() as pool, Subscriber(url, blank(), staging=False, backend="tcp") as subscriber:
        publisher = Publisher(url, linger=20).__enter__()
        publisher.wait_for(1, timeout=10)
        publisher.publish(full(1), version=1)
        leaving = pool.submit(publisher.__exit__, None, None, None)
        staged = subscriber.fetch(timeout=10)
        with pytest.raises(TimeoutError):
            leaving.result(0.3)
        if then == "apply":
            assert (staged.apply(), holds(subscriber.weights, 1)) == (1, True)
        else:
            subscriber.__exit__(None, None, None)
        leaving.result(10)


@pytest.mark.anyio
async def test_leaving_twice_at_once_does_not_stop_the_other_members(url):
    async with rl_bridge.Publisher(url) as publisher:
        for _ in range(3):
            visitor = await rl_bridge.Subscriber(url, blank()).__aenter__()
            await asyncio.gather(*(visitor.__aexit__(None, None, None) for _ in range(2)))
        async with rl_bridge.Subscriber(url, blank(), join_timeout=5) as subscriber:
            await publisher.publish(full(1), version=1)
            assert await subscriber.sync(timeout=10) == 1


@pytest.mark.parametrize("presses", [1, 2, 3])
def test_ctrl_c_is_raised_only_after_the_last_write(url, presses):
    seen = []

    def interrupted():
        for _ in range(presses):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Publisher(url) as publisher, Subscriber(url, blank(), on_apply=seen.append) as subscriber:
            publisher.publish(full(1), version=1)
            with inject("copies.starting", interrupted), pytest.raises(KeyboardInterrupt):
                subscriber.sync(timeout=10)
            assert (holds(subscriber.weights, 1), subscriber.version, seen) == (True, 1, [1])
            publisher.publish(full(2), version=2)
            assert subscriber.sync(timeout=10) == 2
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_just_as_a_call_reaches_the_engine_withdraws_it(url):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Publisher(url) as publisher, Subscriber(url, blank()) as subscriber:
            once("call.sent", lambda: signal.raise_signal(signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                subscriber.sync()
            with pytest.raises(TimeoutError):  # and not "another fetch or sync is waiting"
                subscriber.sync(timeout=0.05)
            publisher.publish(full(1), version=1)
            assert subscriber.sync(timeout=10) == 1
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_hook_that_syncs_gets_an_error_and_not_a_deadlock(url):
    def hook(version):
        if version == 1:
            subscriber.sync(timeout=5)

    with Publisher(url) as publisher, Subscriber(url, blank(), on_apply=hook) as subscriber:
        publisher.publish(full(1), version=1)
        with pytest.raises(RuntimeError, match="on_apply cannot call"):
            subscriber.sync(timeout=10)
        publisher.publish(full(2), version=2)
        assert subscriber.sync(timeout=10) == 2


@pytest.mark.anyio
async def test_another_task_may_sync_while_a_hook_runs(url):
    later = []

    async def hook(version):
        if version == 1:
            later.append(asyncio.create_task(subscriber.sync(timeout=10)))
            await publisher.publish(full(2), version=2)

    async with (
        rl_bridge.Publisher(url) as publisher,
        rl_bridge.Subscriber(url, blank(), on_apply=hook) as subscriber,
    ):
        await publisher.publish(full(1), version=1)
        assert (await subscriber.sync(timeout=10), await later[0]) == (1, 2)


def test_a_weights_function_that_exits_fails_only_its_own_group(url):
    with (
        Publisher(url) as publisher,
        Subscriber(url, lambda view: sys.exit(3)) as broken,
        Subscriber(url, blank()) as healthy,
    ):
        publisher.publish(full(1), version=1)
        with pytest.raises(RuntimeError, match=r"weights function raised SystemExit\(3\)"):
            broken.sync(timeout=10)
        assert healthy.sync(timeout=10) == 1


def test_apply_never_returns_a_version_that_the_weights_no_longer_hold(url):
    with Publisher(url) as publisher, Subscriber(url, blank()) as subscriber:
        publisher.publish(full(1), version=1)
        subscriber.sync(timeout=10)
        present = subscriber.fetch(min_version=1, timeout=10)
        publisher.publish(full(2), version=2)
        subscriber.sync(timeout=10)
        with pytest.raises(RuntimeError, match="no longer hold version 1"):
            present.apply()


@pytest.mark.parametrize("knows", [False, True], ids=["unaware", "knows of the death"])
def test_a_survivor_goes_back_to_an_older_version_across_an_outage_of_the_store(knows):
    def publish(publisher, version, **options):
        return publisher.publish(trainer_part(full(version), publisher.rank, 2), version=version, **options)

    options = {"world_size": 2, "lease": 2.0}
    coordinator = Coordinator(free_address()).__enter__()
    url = coordinator.url
    with Publisher(url, rank=1, **options) as survivor:
        with Publisher(url, rank=0, **options) as doomed:
            for publisher in doomed, survivor:
                publish(publisher, 9)
            until(lambda: survivor._inner._front.core.membership.roster.head)
            if knows:
                doomed.__exit__(None, None, None)
                until(lambda: survivor._inner._front.core.retention.broken)
            coordinator.__exit__(None, None, None)
        until(lambda: survivor._inner._front.core.membership.store is None)
        with pytest.raises(TimeoutError, match="needs a new run"):
            publish(survivor, 5, timeout=0.1)
        with (
            Coordinator(url),
            Publisher(url, rank=0, **options) as new,
            Subscriber(url, blank()) as subscriber,
        ):
            for publisher in survivor, new:
                publish(publisher, 5, timeout=20)
            assert (subscriber.sync(timeout=20), holds(subscriber.weights, 5)) == (5, True)


def test_a_version_published_into_a_broken_run_is_never_reported_as_delivered(url):
    with Subscriber(url, blank()) as subscriber, Publisher(url, rank=0, world_size=2) as survivor:
        with Publisher(url, rank=1, world_size=2) as doomed:
            for publisher in survivor, doomed:
                publisher.publish(trainer_part(full(9), publisher.rank, 2), version=9)
            assert subscriber.sync(timeout=20) == 9
        update = survivor.publish(trainer_part(full(4), 0, 2), version=4)
        with pytest.raises(PeerLost, match="trainer rank 1 left"):
            update.wait(20)


def test_a_rank_still_hears_its_leader_after_a_connection_that_it_gave_up_arrives_late(url):
    with (
        Publisher(url) as publisher,
        Subscriber(url, blank(0, 2), group="g", rank=0, world_size=2) as first,
        Subscriber(url, blank(1, 2), group="g", rank=1, world_size=2) as second,
        ThreadPoolExecutor() as pool,
    ):
        leader, follower = (s._inner._front.core for s in (first, second))
        member, team = follower.membership, leader._team
        waiting = [pool.submit(s.sync, timeout=10) for s in (first, second)]
        until(lambda: (status := team.statuses.get(member.me.id)) and status.ask)  # it has no more to say
        present = team._followers[member.me.id]

        async def arrive_late():
            late = await Connection.dial(
                leader.membership.me.address, JobService.TEAM, member.token, 5, "leader"
            )
            late.post(_Join(team.view.id, member.me.id))
            while team._followers[member.me.id] is present:
                await asyncio.sleep(0.005)
            await late.aclose()

        IoThread._shared.call_blocking(arrive_late)
        publisher.publish(full(1), version=1)
        assert [future.result() for future in waiting] == [1, 1]
