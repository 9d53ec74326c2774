"""Real trainers and generators, on both stores, while the store fails."""

import contextlib
import threading
import time

import pytest
import torch

from resilience._membership.store import connect
from rl_bridge import Shard
from rl_bridge.blocking import Coordinator, Job, Publisher, Subscriber
from tests.etcd import Etcd, free_ports
from tests.procs import until
from transport._runtime.io_thread import IoThread

LEASE = 2.0
ROWS = 12


def full(version):
    return torch.randn(ROWS, 64, generator=torch.Generator().manual_seed(version))


def generator(parent, url, group, rank, world_size, lease):
    """Polls and serves without a pause, and checks its bytes at each step."""

    def weights(view):
        rows = ROWS // view.world_size
        return {"w": Shard(torch.zeros(rows, 64), (ROWS, 64), (view.rank * rows, 0))}

    with Subscriber(url, weights, group=group, rank=rank, world_size=world_size, lease=lease) as subscriber:
        parent.send("ready")
        while True:
            # Each command is a number of steps, which keeps the ranks of a group in lockstep.
            steps, longest = parent.recv(), 0.0
            for _ in range(steps):
                started = time.monotonic()
                if staged := subscriber.poll():
                    staged.apply()
                longest = max(longest, time.monotonic() - started)
                if subscriber.version is not None:
                    held = full(subscriber.version).chunk(subscriber.world_size)[subscriber.rank]
                    assert torch.equal(subscriber.weights["w"].tensor, held)
                time.sleep(0.01)
            parent.send((subscriber.version, subscriber.world_size, longest))


def coordinator(parent, address):
    with Coordinator(address):
        parent.send("ready")
        parent.recv()


class Embedded:
    """A coordinator process, with the controls of an etcd node."""

    def __init__(self, spawn):
        self._spawn, self.url = spawn, f"tcp://127.0.0.1:{free_ports(1)[0]}"
        self.start()

    def start(self):
        child = self._spawn(coordinator, self.url)
        child.recv()
        self.kill, self.freeze, self.thaw = child.kill, child.freeze, child.thaw


class Running:
    """A trainer in this process, groups `pair` and `single` in others, and a log of the job's changes."""

    def __init__(self, stack, spawn, url, lease, singles_lease):
        self.url, self.version, self.changes = url, 0, []
        seats = [("pair", 0, 2, lease), ("pair", 1, 2, lease), ("single", 0, 1, singles_lease or lease)]
        self.children = {seat[:2]: spawn(generator, url, *seat) for seat in seats}
        for child in self.children.values():
            child.recv()
        self.publisher = stack.enter_context(Publisher(url, lease=lease, linger=0))
        self.job = stack.enter_context(Job(url))
        assert self.sync().dropped == {}
        self.members = self.identities()
        watch = self.job.watch()
        threading.Thread(target=lambda: self.changes.extend(watch), daemon=True).start()

    def identities(self):
        return [(m.id, m.group, m.rank, m.state, m.epoch) for m in self.job.members()]

    def step(self):
        for child in self.children.values():
            child.send(3)
        return [child.recv(10) for child in self.children.values()]

    def serve(self, seconds):
        """No step may wait for the store: one that did would take a whole lease."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert all(version and longest < 0.8 * LEASE for version, _, longest in self.step())

    def publish(self):
        self.version += 1
        return self.publisher.publish({"w": full(self.version)}, self.version)

    def sync(self, update=None):
        update = update or self.publish()
        try:
            until(lambda: all(version == self.version for version, *_ in self.step()))
        except TimeoutError as error:
            error.add_note(
                f"for version {self.version}, the generators say {self.step()} after {self.changes}"
            )
            update.wait(0.1)  # it raises what the trainer knows
            raise
        return update.wait(20)

    def check_unharmed(self, update):
        report = self.sync(update)
        assert (sorted(report.delivered), report.dropped) == (["pair", "single"], {})
        assert self.identities() == self.members
        assert self.changes == []

    def drops(self):
        return {(c.group, c.member.rank): c.reason for c in self.changes if c.kind == "dropped"}


@pytest.fixture(params=["embedded", "etcd"])
def store(request, spawn):
    """Its URL, and the process to break."""
    if request.param == "etcd":
        with Etcd() as etcd:
            yield etcd.url(), etcd.nodes[0]
    else:
        yield (server := Embedded(spawn)).url, server


@pytest.fixture
def run(spawn):
    with contextlib.ExitStack() as stack:
        yield lambda url, lease=LEASE, singles_lease=None: Running(stack, spawn, url, lease, singles_lease)


def keys(url):
    async def read():
        async with contextlib.aclosing(await connect(url, b"", 5)) as store:
            return set((await store.changes()).records)

    engine = IoThread.acquire()
    try:
        return engine.call_blocking(read)
    finally:
        engine.release()


def test_nobody_is_dropped_when_the_store_freezes_or_restarts(store, run):
    url, server = store
    job = run(url)
    for fail, recover in (server.freeze, server.thaw), (server.kill, server.start):
        fail()
        started = time.monotonic()
        update = job.publish()
        assert time.monotonic() - started < 0.8 * LEASE  # nor does the trainer wait for the store
        job.serve(1.2 * LEASE)
        recover()
        job.sync(update)
        job.serve(1.2 * LEASE)  # a wrong verdict would take this long
        job.check_unharmed(job.publish())


def test_members_killed_during_an_outage_are_dropped_after_it(store, run):
    url, server = store
    job = run(url)
    server.kill()
    for seat in ("pair", 0), ("single", 0):
        job.children.pop(seat).kill()
    job.serve(0.2)
    server.start()
    until(lambda: job.step()[0][1] == 1 and len(job.drops()) == 2)
    assert set(job.drops()) == {("pair", 0), ("single", 0)}
    assert list(job.sync().delivered) == ["pair"]
    assert [(m.group, m.rank, m.world_size) for m in job.job.members()] == [(None, 0, 1), ("pair", 0, 1)]


def test_a_crash_is_seen_without_the_lease(store, run):
    job = run(store[0], lease=600)
    job.children.pop(("pair", 1)).kill()
    assert "has died" in until(job.drops, 10)["pair", 1]
    until(lambda: job.step()[0][1] == 1)
    assert job.sync().dropped == {}


def test_a_frozen_member_is_dropped_and_its_records_go(store, run):
    url, _ = store
    job = run(url, lease=60, singles_lease=LEASE)
    assert {"view/single", "progress/single"} <= keys(url)
    frozen = job.children.pop(("single", 0))
    frozen.freeze()
    assert "silent" in job.sync().dropped["single"]
    assert list(until(job.drops)) == [("single", 0)]
    live = {f"member/{member.id}" for member in job.job.members()}
    until(lambda: keys(url) == live | {"head", "holders", "summary", "view/", "view/pair", "progress/pair"})


def test_nobody_is_dropped_when_etcd_loses_a_node_or_its_leader(run):
    with Etcd(3) as etcd:
        job = run(etcd.url())
        leader = etcd.leader()
        leader.freeze()
        job.serve(2.2)
        job.check_unharmed(job.publish())
        leader.thaw()  # it still takes itself for the leader, and every lease for ended
        job.serve(1.5)
        (leader := etcd.leader()).kill()
        job.serve(2.2)
        job.check_unharmed(job.publish())
