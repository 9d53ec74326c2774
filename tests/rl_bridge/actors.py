"""Trainer and generator ranks in real processes, driven call by call, and checked against the full tensors."""

import contextlib
import functools
import itertools
import time

import torch

from resilience import split
from resilience._transfer import reading
from rl_bridge import Shard, blocking
from tests.fault_points import arm, die, freeze, tune
from tests.procs import until

MIB = 1 << 20
LEASE = 60  # no load on the machine runs it out
SHORT_LEASE = 1.5  # for a member whose silence is to be noticed


def full(version, mib=0, salt=0):
    """The model at a version: every element differs from that of any other version."""
    shapes = {"rows": (23 + 256 * mib, 1024 if mib else 6), "columns": (5, 29), "norm": (7,)}
    return {
        name: torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape) * 31
        + version
        + 1000 * salt
        for name, shape in shapes.items()
    }


def part(tensors, rank, world_size, dims):
    """Views of one rank's share. A tensor that `dims` does not name is replicated."""
    shards = {}
    for name, tensor in tensors.items():
        offset = [0] * tensor.ndim
        local = tensor
        if (dim := dims.get(name)) is not None:
            span = split(tensor.shape[dim], world_size)[rank]
            offset[dim], local = span.start, tensor.narrow(dim, span.start, len(span))
        shards[name] = Shard(local, tensor.shape, offset)
    return shards


def trainer_part(tensors, rank, world_size):
    return part(tensors, rank, world_size, dict.fromkeys(tensors, 0))


def generator_part(tensors, rank, world_size):
    return part(tensors, rank, world_size, {"rows": 0, "columns": 1})


def blank(rank=0, world_size=1, mib=0):
    shards = generator_part(full(0, mib), rank, world_size)
    return {
        name: Shard(torch.full_like(s.tensor, -1), s.global_shape, s.offset) for name, s in shards.items()
    }


def holds(weights, version, rank=0, world_size=1, mib=0, salt=0):
    expected = generator_part(full(version, mib, salt), rank, world_size)
    return all(torch.equal(weights[name].tensor, shard.tensor) for name, shard in expected.items())


class _Rank:
    def __init__(self, parent):
        self.parent, self.stack = parent, contextlib.ExitStack()

    def close(self):
        self.stack.close()

    def each_chunk(self, action, after=0, seconds=0.0, until_exists=None):
        """Once `after` TCP chunks have moved: `slow` down, `die`, `freeze`, or `cut` the stream, once.

        Chunks grow with the link's speed, so a large one counts once for each MiB.
        """
        count = itertools.count()

        def moving(chunk):
            indices = [next(count) for _ in range(max(1, chunk.nbytes // MIB))]
            if after in indices:
                self.parent.send("midway")
                if action == "cut":
                    raise ConnectionResetError("cut by the test")
                if action in ("die", "freeze"):
                    time.sleep(0.2)  # let what was sent arrive
                    (die if action == "die" else freeze)()
            if indices[-1] >= after:
                time.sleep(seconds)
                until(lambda: until_exists is None or until_exists.exists())

        arm("chunk.moving", moving)

    def statistics(self):
        return self.member.statistics()


class Trainer(_Rank):
    def __init__(self, parent, url, mib=0, salt=0, replicated=False, hosts=False, **options):
        super().__init__(parent)
        if hosts:
            self.stack.enter_context(blocking.Coordinator(url))
        self.mib, self.salt, self.replicated = mib, salt, replicated
        self.member = self.stack.enter_context(blocking.Publisher(url, **options))

    def publish(self, version):
        tensors = full(version, self.mib, self.salt)
        if not self.replicated:
            tensors = trainer_part(tensors, self.member.rank, self.member.world_size)
        self.update = self.member.publish(tensors, version=version)

    def wait(self, timeout=30, **options):
        return self.update.wait(timeout, **options)


class Generator(_Rank):
    def __init__(self, parent, url, mib=0, elastic=False, **options):
        super().__init__(parent)
        self.mib, self.changes, self.applied, self.traps = mib, [], [], {}
        weights = (
            self.allocate if elastic else blank(options.get("rank", 0), options.get("world_size", 1), mib)
        )
        subscriber = blocking.Subscriber(
            url, weights, on_apply=self.on_apply, on_group_change=self.on_group_change, **options
        )
        self.member = self.stack.enter_context(subscriber)

    def allocate(self, view):
        self.spring("allocate")
        return blank(view.rank, view.world_size, self.mib)

    def on_apply(self, version):
        self.spring("apply")
        self.applied.append(version)

    def on_group_change(self, view):
        self.changes.append((view.rank, view.world_size, view.epoch, view.reason))

    def trap(self, where, action):
        self.traps[where] = action

    def spring(self, where):
        action = self.traps.pop(where, None)
        if action == "die":
            die()
        if action:
            raise RuntimeError(action)

    def sync(self, min_version=None, timeout=30):
        return self.member.sync(min_version, timeout=timeout)

    def sync_at(self, world_size, min_version=0):
        """Sync through however many layouts come before the one of this size."""
        self.sync(min_version)
        while self.member.world_size != world_size:
            self.sync()
        return self.member.version

    def fetch(self, min_version=None, timeout=30):
        self.staged = self.member.fetch(min_version, timeout=timeout)
        return self.staged.version

    def apply(self):
        return self.staged.apply()

    def holds(self, version, salt=0):
        member = self.member
        return holds(member.weights, version, member.rank, member.world_size, self.mib, salt)

    def stay_with_relays(self):
        """A busy machine makes any relay seem too slow."""
        tune(reading, "_SLACK", 60)

    def corrupt(self):
        for shard in self.member.weights.values():
            shard.tensor.data.add_(1)

    def get(self, name):
        return getattr(self.member if hasattr(self.member, name) else self, name)


def _serve(parent, kind, url, options):
    actor = kind(parent, url, **options)
    parent.send("entered")
    while True:
        name, args, kwargs = parent.recv()
        try:
            parent.send(("result", getattr(actor, name)(*args, **kwargs)))
        except Exception as error:
            parent.send(("error", error))


class Remote:
    """`remote.sync()` calls and waits; `remote.start("sync")` and `remote.result()` do it apart."""

    def __init__(self, child):
        self.child = child
        self.kill, self.freeze, self.thaw = child.kill, child.freeze, child.thaw

    def start(self, name, *args, **kwargs):
        self.child.send((name, args, kwargs))

    def midway(self):
        assert self.child.recv() == "midway"

    def result(self):
        while (reply := self.child.recv()) == "midway":
            pass
        if reply[0] == "error":
            raise reply[1]
        return reply[1]

    def call(self, name, *args, **kwargs):
        self.start(name, *args, **kwargs)
        return self.result()

    def __getattr__(self, name):
        return functools.partial(self.call, name)


def everyone(remotes, name, *args, **kwargs):
    for remote in remotes:
        remote.start(name, *args, **kwargs)
    return [remote.result() for remote in remotes]


class Cluster:
    def __init__(self, url, spawn):
        self.url, self.spawn = url, spawn

    def enter(self, kind, ranks, **options):
        options = {"lease": LEASE, **options}
        children = [self.spawn(_serve, kind, self.url, {**options, "rank": rank}) for rank in ranks]
        for child in children:
            assert child.recv() == "entered"
        return [Remote(child) for child in children]

    def trainers(self, world_size=1, ranks=None, **options):
        return self.enter(Trainer, ranks or range(world_size), world_size=world_size, **options)

    def group(self, name, world_size=1, ranks=None, **options):
        return self.enter(Generator, ranks or range(world_size), group=name, world_size=world_size, **options)
