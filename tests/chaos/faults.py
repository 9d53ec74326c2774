"""The faults. Each is a generator that does its harm, yields the seconds to wait, and then repairs it.

One that finds no victim returns before it counts itself, and the driver draws another.
"""

import contextlib
import logging
import math
import os
import re
import signal
import subprocess
import time
from collections import Counter

from tests.chaos.ledger import Violation
from tests.chaos.ranks import LEASE

from . import leaks

log = logging.getLogger("chaos")


class Faults:
    def __init__(self, job, network, hosts, store_hosts, etcd, spared, start_trainer, random):
        self.counts = Counter()
        self._job, self._network, self._hosts, self._store_hosts = job, network, hosts, store_hosts
        self._etcd, self._spared, self._start_trainer, self._random = etcd, spared, start_trainer, random
        self._taken = set()
        self._kinds = {
            self._kill: 8,
            self._freeze: 6,
            self._trap: 6,
            self._hold_gil: 4,
            self._fork: 3,
            self._ctrl_c: 3,
            self._discard: 3,
            self._cut: 4,
            self._partition: 5,
            self._kill_store: 6,
            self._freeze_store: 1,
            self._partition_store: 1,
            self._restart_trainer: 2,
        }
        self._deck = []

    @contextlib.contextmanager
    def sparing_the_source(self):
        """With the trainer or the store down no weights move, so some bursts leave both alone."""
        with self._holding("store", *self._job.trainers):
            yield

    def inject(self):
        """Start one fault. They are dealt from a deck, so that a short run has most kinds."""
        before = self.counts.total()
        while self.counts.total() == before:
            if not self._deck:
                self._deck = [kind for kind, copies in self._kinds.items() for _ in range(copies)]
                self._random.shuffle(self._deck)
            self._job.schedule(self._deck.pop()())

    def _count(self, kind, victim):
        self.counts[kind] += 1
        log.info("FAULT %s: %s", kind, victim)

    def _duration(self):
        """From a hiccup, through the very end of the lease, to well beyond it."""
        return LEASE * self._random.choice([0.1, 0.5, 0.9, 1.1, 1.5, 1.8]) * self._random.uniform(0.9, 1.1)

    @contextlib.contextmanager
    def _holding(self, *things):
        self._taken.update(things)
        yield
        self._taken.difference_update(things)

    @contextlib.contextmanager
    def _excusing(self, slots):
        for slot in slots:
            slot.excuses += 1
        yield
        for slot in slots:
            slot.excuses -= 1
            slot.excused_until = time.monotonic() + 2 * LEASE  # it hears of its drop afterwards

    def _victim(self):
        free = [s for s in self._job.slots if s.child and s not in self._taken and s not in self._spared]
        return self._random.choices(free, [1 if s.spec.group else 2 for s in free])[0] if free else None

    # Ranks

    def _kill(self):
        if slot := self._victim():
            self._count(f"SIGKILL of {_role(slot)}", slot.name)
            with self._holding(slot):
                yield from self._replace(slot)

    def _replace(self, slot):
        self._job.kill(slot)
        yield self._random.choice([0, 0.2, 1, 2, 3])
        self._job.start(slot)

    def _freeze(self):
        if slot := self._victim():
            self._count(f"SIGSTOP of {_role(slot)}", slot.name)
            with self._holding(slot):
                yield from self._stop(slot)

    def _stop(self, slot):
        with self._excusing([slot]):
            slot.signal(signal.SIGSTOP)
            yield self._duration()
            slot.signal(signal.SIGCONT)

    def _trap(self):
        """A kill or a freeze at the worst moment. If that does not come soon, it strikes anyway."""
        if not (slot := self._victim()):
            return
        spec, deadly = slot.spec, self._random.random() < 0.6
        places = ["transfer"] + ["apply"] * bool(spec.group) + ["reshard"] * spec.elastic
        where = self._random.choice(places + ["staged"] * (spec.style == "poll"))
        self._count(f"{'SIGKILL' if deadly else 'SIGSTOP'} of {_role(slot)}", f"{slot.name} at {where}")
        with self._holding(slot), self._excusing([slot]):
            slot.trapped, slot.disarmed = None, False
            slot.child.send(["trap", where])
            for _ in range(50):
                yield 0.02
                if slot.trapped:
                    self._job.counts[f"faults timed at {where}"] += 1
                    break
            if deadly:
                yield from self._replace(slot)
            else:
                slot.child.send(["trap", None])
                yield from self._stop(slot)
                while not slot.disarmed:  # it may yet walk into the trap
                    yield 0.05
                    slot.signal(signal.SIGCONT)
                yield 0.1
                slot.signal(signal.SIGCONT)

    def _hold_gil(self):
        if slot := self._victim():
            self._count(f"GIL stall of {_role(slot)}", slot.name)
            with self._holding(slot), self._excusing([slot]):
                slot.awake = False
                slot.child.send(["hold the GIL", self._duration()])
                while not slot.awake:
                    yield 0.05

    def _fork(self):
        """A child outlives its parent, half of the time. A coordinator's successor must get the same port."""
        hosting = self._job.coordinator and "store" not in self._taken and self._random.random() < 0.3
        if not (slot := self._job.coordinator if hosting else self._victim()):
            return
        self._count("forked child", slot.name)
        with self._holding("store" if hosting else slot):
            slot.forked = None
            slot.child.send(["fork"])
            while not (child := slot.forked) or not leaks.stopped(child):
                yield 0.02
            # UCX and NIXL open sockets of their own. One of ours may have been a microsecond old.
            held = leaks.descriptors(child)
            sockets = 0 if {"ucx", "nixl"} & set(slot.spec.backend) else str(held).count("socket:")
            if sockets > 1 or "rl-bridge" in str(held):
                raise Violation(f"leak: a child of {slot.name} has open {held}")
            if self._random.random() < 0.5:
                yield from self._replace(slot)
            yield 0.5
            os.kill(child, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):  # an orphan is ours, since this is process 1
                os.waitpid(child, 0)

    def _ctrl_c(self):
        """Many times over, in `sync`, `publish` and `wait`. The rank catches it and calls again."""
        if (slot := self._victim()) and slot.spec.style != "poll":
            self._count(f"Ctrl-C in {_role(slot)}", slot.name)
            with self._holding(slot):
                slot.child.send(["ctrl-c", 1.0])
                yield 1.0

    def _discard(self):
        """As an engine that sleeps: with a word, after which the same version must come again, or without."""
        if (slot := self._victim()) and slot.spec.group and slot.spec.style != "sync":
            how = self._random.choice(["invalidate", "silently"])
            self._count(f"weights discarded ({how})", slot.name)
            with self._holding(slot):
                slot.awake = False
                slot.child.send(["discard", how])
                while not slot.awake:
                    yield 0.05

    def _restart_trainer(self):
        trainers = self._job.trainers
        # With none, an earlier restart is still under way, and would bring a second trainer.
        if trainers and not any(slot in self._taken or slot in self._spared for slot in trainers):
            size = self._random.choice([n for n in (1, 2, 3) if n != len(trainers)])
            self._count("SIGKILL of the whole trainer, which returns resized", size)
            for slot in trainers:
                self._job.remove(slot)
            yield self._random.choice([0, 0.5, 2])
            self._start_trainer(size)

    # The network

    def _cut(self):
        """Reset all or some of the TCP connections of one host, several times over."""
        host, share = self._random.choice(self._hosts + self._store_hosts[:1]), self._random.choice([0.3, 1])
        if not _ss(host):
            return
        self._count("cut connections", f"{share:.0%} of {host.ip}")
        for _ in range(3):
            ends = _between_processes(host)
            if ends := self._random.sample(ends, math.ceil(share * len(ends))):
                which = " or ".join(f"( src {local} and dst {peer} )" for local, peer in ends)
                self._job.counts["connections reset"] += len(_ss(host, "--kill", which))
            yield self._random.uniform(0.02, 0.3)

    def _partition(self):
        """A host from all others, or from just one, while both still reach the store."""
        guarded = {
            s.host for s in self._job.slots if s in self._spared or (s in self._taken and not s.spec.group)
        }
        free = [host for host in self._hosts if host not in self._taken and host not in guarded]
        if len(free) < 2:
            return
        a, b = self._random.sample(free, 2)
        if self._random.random() < 0.6:
            self._count("partition of a host", a.ip)
            yield from self._separate([a], None, self._duration(), {a})
        else:
            self._count("partition between two hosts", f"{a.ip} and {b.ip}")
            yield from self._separate([a], [b], self._duration() * 1.5, {a, b})

    def _separate(self, side, others, seconds, affected):
        with self._holding(*side, *(others or ())):
            self._job.cuts.append(cut := (side, others, affected))
            self._network.partition(side, others)
            yield seconds
            self._job.cuts.remove(cut)
            self._network.heal(side, others)
            for rest in self._job.cuts:  # they may have had links in common
                self._network.partition(*rest[:2])
            for slot in self._job.slots:
                if slot.host in affected:
                    slot.excused_until = time.monotonic() + 2 * LEASE

    # The store, which has one fault at a time

    def _kill_store(self):
        if "store" in self._taken:
            return
        with self._holding("store"):
            if self._etcd:
                node = self._etcd.leader()
                self._count("SIGKILL of etcd's leader", node.address)
                node.kill()
                yield self._duration()
                node.start()
                yield 0.5
            else:
                self._count("SIGKILL of the coordinator", "")
                self._job.kill(self._job.coordinator)
                yield self._duration()
                self._job.start(self._job.coordinator)

    def _freeze_store(self):
        if "store" in self._taken:
            return
        with self._holding("store"):
            if self._etcd:
                node = self._etcd.leader()
                self._count("SIGSTOP of etcd's leader", node.address)
                node.freeze()
                yield self._duration()
                node.thaw()
            else:
                self._count("SIGSTOP of the coordinator", "")
                yield from self._stop(self._job.coordinator)

    def _partition_store(self):
        """The store cannot tell this from the silence of its members, so any of them may be dropped."""
        if "store" in self._taken or len(self._spared) > 1:
            return
        with self._holding("store"):
            host = self._store_hosts[self._etcd.nodes.index(self._etcd.leader()) if self._etcd else 0]
            self._count(f"""partition of {"etcd's leader" if self._etcd else "the coordinator"}""", host.ip)
            yield from self._separate([host], None, self._duration(), set(self._hosts))


def _role(slot):
    if slot.spec.group is None:
        return "a trainer rank"
    return f"a rank of {'an elastic' if slot.spec.elastic else 'a fixed'} group"


def _between_processes(host):
    """NIXL also connects to itself, and no fault of a network cuts that."""
    rows = [line.split() for line in _ss(host, "--processes")]
    owners = {(row[2], row[3]): re.findall(r"pid=(\d+)", " ".join(row[4:])) for row in rows}
    return [ends for ends, pids in owners.items() if not pids or owners.get(ends[::-1]) != pids]


def _ss(host, *arguments):
    options, filters = arguments[:1], arguments[1:]
    with host.entered():
        command = ["ss", "-Htn", *options, "state", "established", *filters]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
