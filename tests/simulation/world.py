"""The virtual clock, the network and the store."""

import heapq
import itertools
import math
import random
from collections import defaultdict

from resilience._membership.store.base import QUIET, StoreChanges
from resilience._membership.store.table import Table

from .record import Record

LEASE = 1.0
_TICK = LEASE / 4


class Node:
    """A process. A dead one loses its events, and a frozen one gets them when it wakes."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.alive = True
        self.backlog = None
        self.links = []
        self.slowness = 1.0

    def after(self, delay, action, *args):
        self.world.at(self.world.now + delay, self, action, *args)

    def die(self):
        self.alive = False
        for link in list(self.links):
            link.cut()

    def freeze(self):
        if self.backlog is None:
            self.backlog = []

    def thaw(self):
        backlog, self.backlog = self.backlog or [], None
        for action, args in backlog:
            if self.alive:
                action(*args)


class Link:
    """A connection. Order holds within it and nowhere else, and a cut loses what is on its way."""

    def __init__(self, one, other):
        self.ends, self.open = (one, other), True
        self._due = [0.0, 0.0]
        for end in self.ends:
            end.links.append(self)

    def send(self, to, action, *args):
        world, side = to.world, to is self.ends[1]
        if self.open:
            delay = world.delay() * self.ends[0].slowness * self.ends[1].slowness
            self._due[side] = due = max(self._due[side], world.now + delay)
            world.busy_until = max(world.busy_until, due)
            world.at(due, to, self._arrive, action, args)

    def _arrive(self, action, args):
        if self.open:
            action(self, *args)

    def cut(self, silence=0.0):
        if self.open:
            self.open = False
            for end in self.ends:
                end.links.remove(self)
                end.after(end.world.delay() + silence * end.world.random.random(), end.lost, self)


class Store(Node):
    def __init__(self, world):
        super().__init__(world, "store")
        self.table = Table(1)
        self.up = True
        self._quiet_watchers = []
        self.clock = 0.0  # stands still while it is down

    def lost(self, link):
        pass

    def watch(self, member):
        link = Link(member, self)
        link.send(member, member.on_changes, self.table.contents())
        return link

    def watch_quiet(self, link):
        self._quiet_watchers = [other for other in self._quiet_watchers if other.open] + [link]
        link.send(link.ends[0], link.ends[0].on_quiet, self.table.quiet())

    def commit(self, link, txn):
        changes = self.table.commit(txn)
        self._broadcast(changes)
        link.send(link.ends[0], link.ends[0].on_reply, _quiet(changes))

    def go_down(self, *, forget):
        self.up = False
        for link in list(self.links):
            link.cut()
        if forget:
            self.table = Table(self.table.revision + 10**6)

    def tick(self):
        """All renewals happen here, which saves most of a schedule's events."""
        if self.up:
            self.clock += _TICK
            for link in self.links:
                link.ends[0].renew()
            self._broadcast(self.table.expire(self.clock))
        self.after(_TICK, self.tick)

    def _broadcast(self, changes):
        if changes and changes.records:
            self.world.record.stored(changes)
            quiet = _quiet(changes)
            for link in self._quiet_watchers if quiet else ():
                link.send(link.ends[0], link.ends[0].on_quiet, quiet)
            others = {key: record for key, record in changes.records.items() if key not in quiet}
            for link in self.links if others else ():
                link.send(link.ends[0], link.ends[0].on_changes, StoreChanges(changes.revision, others))


def _quiet(changes):
    return {key: r for key, r in changes.records.items() if key.startswith(QUIET)} if changes else {}


class World:
    def __init__(self, seed, trace=None):
        self.random = random.Random(seed)
        self.now = self.busy_until = 0.0
        self.calm = self.over = False  # faults have stopped; the last version is published
        self.record = Record(self)
        self.members = {}  # all that ever were, by id
        self.partitions = []  # pairs of lists of nodes
        self.ambushes = defaultdict(list)
        self._trace = trace
        self._events, self._count = [], itertools.count()
        self._latency = self.random.choice([0.0005, 0.003, 0.01])
        self.store = Store(self)
        self.store.tick()

    def log(self, *words):
        if self._trace:
            self._trace(" ".join([f"{self.now:8.4f}", *map(str, words)]))

    def moment(self, name):
        """Races are narrow, so some faults lie in wait for a step of the protocol."""
        if self.ambushes[name] and not self.calm:
            self.at(self.now + self.delay() / 2, None, *self.ambushes[name].pop())

    def new_id(self):
        return f"{self.random.getrandbits(24):06x}"

    def delay(self):
        draw = self.random.random()
        return self._latency * (draw * 400 if draw < 0.04 else draw)

    def chance(self, probability):
        """Of a fault. Never, once faults have stopped."""
        return not self.calm and self.random.random() < probability

    def reaches(self, one, other):
        return other.alive and not any(
            (one in left and other in right) or (one in right and other in left)
            for left, right in self.partitions
        )

    def at(self, time, node, action, *args):
        heapq.heappush(self._events, (time, next(self._count), node, action, args))

    def run(self, until):
        events, budget = self._events, 200_000
        while events[0][0] <= until:
            self.now, _, node, action, args = heapq.heappop(events)
            if node is None or (node.alive and node.backlog is None):
                action(*args)
            elif node.alive:
                node.backlog.append((action, args))
            if not (budget := budget - 1):
                self.record.fail("settles", "the events never end")
        self.now = until

    @property
    def next_alarm(self):
        return min((m.wake for m in self.members.values() if m.alive), default=math.inf)
