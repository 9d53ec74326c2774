"""A member that is dropped only because it stood still joins again by itself."""

import contextlib
import ctypes
import logging
import socket
import socketserver
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Thread

import pytest
import torch

from bench.hosts import Network, enter
from resilience import Dropped
from rl_bridge import Shard
from rl_bridge.blocking import Coordinator, Job, Publisher, Subscriber
from tests.etcd import free_address
from tests.procs import until
from tests.rl_bridge.actors import LEASE, SHORT_LEASE, Cluster, everyone
from transport import PeerLost
from transport._link import parse
from transport._runtime import inject

TOKEN = "secret"


def hold_gil(parent):
    """Until the parent writes, since a call through PyDLL keeps the GIL."""
    parent.send("stalling")
    waiting = (ctypes.c_int * 2)(parent.fileno(), 1)
    ctypes.PyDLL(None).poll(waiting, 1, -1)
    parent.recv()


def hold_gil_after_a_renewal(parent):
    over = Event()

    def once():
        if not over.is_set():
            hold_gil(parent)
            over.set()

    with inject("member.renewed", once):
        over.wait()


def await_a_drop(parent):
    """A rank that publishes before it has heard of the drop is told to publish again, which is tested apart."""
    heard = Event()
    with inject("publisher.view_entered", lambda view: view and not view.active and heard.set()):
        parent.send("watching")
        assert heard.wait(30)


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.seen = []
        logging.getLogger("resilience").addHandler(self)

    def emit(self, record):
        self.seen.append(record.getMessage())


def tell_warnings(parent):
    parent.send(logging.getLogger("resilience").handlers[-1].seen)


def trainer(parent, url, rank=0, size=1, stalls=True):
    warnings, lease = Warnings(), SHORT_LEASE if stalls else LEASE
    with Publisher(url, rank=rank, world_size=size, lease=lease, linger=0) as publisher:
        parent.send("joined")
        while order := parent.recv():
            if callable(order):
                order(parent)
                continue
            part = Shard(torch.full((2,), float(abs(order))), (2 * size,), (2 * rank,))
            update = publisher.publish({"w": part}, abs(order))
            if order > 0:  # a negative one is not waited for
                parent.send(update.wait(30).delivered)
    return warnings.seen


def generator(parent, url, rank, size, stalls):
    w, lease = torch.zeros(2), SHORT_LEASE if stalls else LEASE
    with Subscriber(
        url, {"w": w}, group="g", rank=rank, world_size=size, lease=lease, linger=0
    ) as subscriber:
        parent.send("joined")
        while order := parent.recv():
            if callable(order):
                order(parent)
            else:
                parent.send((subscriber.sync(order, timeout=30), w.tolist(), subscriber.usable))


def started(children):
    assert [child.recv() for child in children] == ["joined"] * len(children)
    return children


def stall(url, children, how=hold_gil):
    """Return once the job has dropped them, while they still hold the GIL."""
    with Job(url) as job:
        before = len(job.members())
        assert [child.ask(how) for child in children] == ["stalling"] * len(children)
        until(lambda: len(job.members()) == before - len(children))


def wake(children):
    for child in children:
        child.send("wake")


@pytest.mark.parametrize(("size", "stalled"), [(1, [0]), (2, [0]), (2, [1]), (2, [0, 1])])
def test_a_trainer_that_held_the_gil_goes_on(url, spawn, size, stalled):
    ranks = started([spawn(trainer, url, rank, size, rank in stalled) for rank in range(size)])
    w = torch.zeros(2 * size)
    with Subscriber(url, {"w": w}, group="g") as subscriber:
        for version in 1, 2, 3:
            if version == 2:
                for rank in set(range(size)) - set(stalled):
                    assert ranks[rank].ask(await_a_drop) == "watching"
                stall(url, [ranks[rank] for rank in stalled])
                wake([ranks[rank] for rank in stalled])
            for rank in ranks:
                rank.send(version)
            assert subscriber.sync(timeout=30) == version
            assert w.tolist() == [version] * len(w)
            assert [rank.recv() for rank in ranks] == [["g"]] * size
    assert any("stalled for" in line and "lease=" in line for line in ranks[stalled[0]].ask(None))


@pytest.mark.parametrize("snapshot", [True, False])
def test_a_version_that_a_stall_has_cut_off_can_be_published_again(url, spawn, snapshot):
    def part(value):
        return {"w": Shard(torch.full((2,), float(value)), (4,), (0,))}

    other, w = started([spawn(trainer, url, 1, 2)]), torch.zeros(4)
    with (
        Publisher(url, world_size=2, linger=0, lease=2, snapshot=snapshot) as publisher,
        Subscriber(url, {"w": w}, group="g") as subscriber,
    ):
        for version, retries_meanwhile in (1, False), (2, True):
            update = publisher.publish(part(version), version)
            stall(url, other)
            with pytest.raises(PeerLost, match="publish again"):
                update.wait(30)
            if retries_meanwhile:
                with pytest.raises(PeerLost):
                    publisher.publish(part(version), version).wait(30)
            wake(other)
            with Job(url) as job:
                until(lambda: [member.state for member in job.members()] == ["active"] * 3)
            for _ in range(2):  # the first attempt may be on its way to a generator
                with pytest.raises(ValueError, match="other weights"):
                    publisher.publish(part(7), version)
            update = publisher.publish(part(version), version)
            other[0].send(version)
            assert (subscriber.sync(timeout=30), w.tolist()) == (version, [version] * 4)
            assert update.wait(30).delivered == other[0].recv() == ["g"]
        with pytest.raises(ValueError, match="must rise"):
            publisher.publish(part(2), 2)


def test_what_was_published_during_a_stall_counts_once_the_rank_is_back(url, spawn):
    other, w = started([spawn(trainer, url, 1, 2)]), torch.zeros(4)
    with (
        Publisher(url, world_size=2, linger=0, lease=2) as publisher,
        Subscriber(url, {"w": w}, group="g") as subscriber,
    ):
        stall(url, other)
        update = publisher.publish({"w": Shard(torch.ones(2), (4,), (0,))}, 1)
        with pytest.raises(PeerLost, match="silent"):
            update.wait(30)
        wake(other)
        other[0].send(1)
        assert (subscriber.sync(timeout=10), w.tolist()) == (1, [1] * 4)
        assert update.wait(30).delivered == other[0].recv() == ["g"]


@pytest.mark.parametrize(("size", "stalled"), [(1, [0]), (2, [0]), (2, [0, 1])])
def test_a_generator_that_held_the_gil_goes_on(url, spawn, size, stalled):
    ranks = started([spawn(generator, url, rank, size, rank in stalled) for rank in range(size)])
    with Publisher(url, linger=0) as publisher, Job(url) as job:
        for version in 1, 2:
            if version == 2:
                stall(url, [ranks[rank] for rank in stalled])
                changes = job.watch()
                wake([ranks[rank] for rank in stalled])
                assert next(c for c in changes if c.kind == "joined").group == "g"
                until(lambda: [m.state for m in job.members()] == ["active"] * (size + 1))
            update = publisher.publish({"w": torch.full((2,), float(version))}, version)
            for rank in ranks:
                rank.send(version)
            assert [rank.recv() for rank in ranks] == [(version, [version] * 2, True)] * size
            until(lambda: update.wait(30).delivered == ["g"])  # noqa: B023


def test_a_holder_that_returns_during_a_fetch_does_not_spoil_the_next_one(url, spawn):
    """That fetch plans for one rank and then for the rest. Neither plan will do for both ranks at once."""
    ranks, w, may_fetch = (
        started([spawn(trainer, url, rank, 2) for rank in range(2)]),
        torch.zeros(4),
        Event(),
    )

    def weights(view):
        may_fetch.wait(30)
        return {"w": w}

    def publish(version):
        for rank in ranks:
            rank.send(-version)

    def come_back():
        if not woken:
            woken.append(wake([ranks[late]]))
            until(lambda: [member.state for member in job.members()] == ["active"] * 3)
            time.sleep(0.1)  # for the subscriber to hear of it

    woken = []
    with Subscriber(url, weights, group="g", backend="tcp") as subscriber, Job(url) as job:
        publish(1)
        until(lambda: job.members()[0].version == 1)
        late = min(job.members()[:2], key=lambda member: member.id).rank  # the last holder in the order
        with ThreadPoolExecutor(1) as pool, inject("staging.allocating", come_back):
            syncing = pool.submit(subscriber.sync, timeout=30)
            time.sleep(0.1)  # for the fetch to be ordered, with both ranks as its holders
            stall(url, [ranks[late]])
            may_fetch.set()
            assert syncing.result() == 1
        publish(2)
        assert (subscriber.sync(timeout=30), w.tolist()) == (2, [2] * 4)


def test_a_renewal_that_was_answered_before_a_stall_does_not_hide_it(url, spawn):
    (rank,), w = started([spawn(trainer, url)]), torch.zeros(2)
    with Subscriber(url, {"w": w}, group="g") as subscriber:
        stall(url, [rank], hold_gil_after_a_renewal)
        wake([rank])
        rank.send(1)
        assert (subscriber.sync(timeout=30), w.tolist(), rank.recv()) == (1, [1, 1], ["g"])
    assert any("stalled for" in line for line in rank.ask(None))


class SlowLink(socketserver.ThreadingTCPServer):
    """A way to a coordinator on which requests take `delay` seconds, or up to twice that."""

    daemon_threads, delay = True, 0.0

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        self.url, self._target = f"tcp://127.0.0.1:{self.server_address[1]}", url.removeprefix("tcp://")
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, member, _):
        def carry(source, target):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    time.sleep(self.delay if source is member else 0)
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        with socket.create_connection(parse(self._target)) as store:
            (answers := Thread(target=carry, args=(store, member), daemon=True)).start()
            carry(member, store)
            answers.join()

    def server_close(self):
        self.shutdown()
        super().server_close()


def test_a_store_that_answers_slower_than_renewals_come_still_ends_the_doubt_after_a_stall():
    def goes_through():
        with contextlib.suppress(TimeoutError):  # a member in doubt waits a whole lease in each call
            return publisher.publish({"w": torch.ones(2)}, 1, timeout=0.5)

    with (
        Coordinator(token=TOKEN) as coordinator,  # it stalls too, so it drops nobody
        SlowLink(coordinator.url) as link,
        Publisher(link.url, token=TOKEN, lease=0.6, linger=0) as publisher,
    ):
        link.delay = 0.13
        ctypes.PyDLL(None).usleep(490_000)
        until(goes_through)
        link.delay = 0


@pytest.mark.parametrize("replacement", ["is there", "has come and gone"])
def test_a_trainer_that_was_replaced_never_publishes_again(url, spawn, replacement):
    old = started([spawn(trainer, url)])
    stall(url, old)
    with contextlib.ExitStack() as stack:
        stack.enter_context(Publisher(url)).publish({"w": torch.ones(2)}, 1)
        if replacement == "has come and gone":
            stack.close()
        wake(old)
        with pytest.raises(Dropped, match="silent"):
            old[0].ask(2)


def at_host(parent, namespace, url):
    enter(namespace)
    return trainer(parent, url)


def coordinator(parent, namespace, address):
    enter(namespace)
    with Coordinator(address, token=TOKEN) as running, Job(running.url, token=TOKEN) as job:
        parent.send(running.url)
        while True:
            name, *args = parent.recv()
            parent.send(len(job.members() if name == "members" else job.exclude(None, reason=args[0])))


@pytest.mark.parametrize("excluded", [False, True])
def test_a_member_that_was_cut_off_comes_back_unless_it_was_excluded_meanwhile(spawn, excluded):
    with Network() as network:
        near, far = network.add(), network.add()
        host = spawn(coordinator, near.path, f"{near.ip}:0")
        (rank,) = started([spawn(at_host, far.path, host.recv(), env={"RL_BRIDGE_TOKEN": TOKEN})])
        network.partition([far])
        if excluded:
            assert host.ask(("exclude", "a bad host")) == 1
        until(lambda: host.ask(("members",)) == 0)
        until(lambda: any("cut off" in line for line in rank.ask(tell_warnings)))
        if excluded:
            time.sleep(SHORT_LEASE + 0.3)  # its record, and the reason in it, go with its lease
        network.heal([far])
        if excluded:
            with pytest.raises(Dropped, match="excluded: a bad host"):
                rank.ask(1)
        else:
            until(lambda: host.ask(("members",)) == 1)


@contextlib.contextmanager
def first_back_to_an_emptied_store(store, url, stalled, other):
    """The other rank has a long lease, and returns when the block ends."""
    other.freeze()
    stalled.freeze()
    store.close()
    store.enter_context(Coordinator(url.removeprefix("tcp://")))
    time.sleep(2)
    stalled.thaw()
    yield
    other.thaw()


def test_a_generator_that_is_first_back_to_an_emptied_store_keeps_its_place_in_the_round(spawn):
    with contextlib.ExitStack() as store:
        cluster = Cluster(url := store.enter_context(Coordinator(free_address())).url, spawn)
        (trainer,) = cluster.trainers()
        (first,), (second,) = cluster.group("g", 2, [0]), cluster.group("g", 2, [1], lease=2)
        trainer.publish(1)
        assert everyone([first, second], "fetch") == [1, 1]
        assert first.apply() == 1
        with first_back_to_an_emptied_store(store, url, second, first):
            assert second.apply() == 1  # which waits until it has joined again
        trainer.publish(2)
        assert everyone([first, second], "sync") == [2, 2]
        assert everyone([first, second], "holds", 2) == [True, True]


def test_a_trainer_that_is_first_back_to_an_emptied_store_waits_for_its_team(spawn):
    with contextlib.ExitStack() as store:
        cluster = Cluster(url := store.enter_context(Coordinator(free_address())).url, spawn)
        (first,), (second,) = cluster.trainers(2, [0]), cluster.trainers(2, [1], lease=2)
        (generator,) = cluster.group("g")
        everyone([first, second], "publish", 1)
        assert generator.sync() == 1
        with first_back_to_an_emptied_store(store, url, second, first):
            time.sleep(0.5)
        everyone([first, second], "publish", 2)
        assert generator.sync() == 2
        assert generator.holds(2)


def test_what_a_woken_trainer_publishes_for_its_old_run_does_not_count_in_the_next(url, cluster):
    (first,), others = cluster.trainers(3, [0], lease=2), cluster.trainers(3, [1, 2])
    (generator,) = cluster.group("g")
    everyone([first, *others], "publish", 5)
    assert generator.sync() == 5
    with Job(url) as job:
        first.freeze()
        others[0].kill()
        until(lambda: len(job.members()) == 2)
        first.thaw()
        until(lambda: len(job.members()) == 3)
    first.publish(6)
    everyone([first, *cluster.trainers(3, [1]), others[1]], "publish", 3)
    assert generator.sync() == 3
    assert generator.holds(3)
