"""One job from start to end: bursts of faults, a wait for it to settle after each, and the leak checks."""

import contextlib
import logging
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from bench.hosts import Network
from tests.chaos.faults import Faults
from tests.chaos.job import Job
from tests.chaos.leaks import Usage
from tests.chaos.ledger import Violation
from tests.chaos.ranks import LEASE, Spec
from tests.etcd import Etcd

from . import leaks

log = logging.getLogger("chaos")
HANG = 15 * LEASE  # seconds without settling, once all faults are repaired
_SLACK = Usage(descriptors=4, threads=4, mib=12, objects=5000)


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)
    settling: list[float] = field(default_factory=list)
    usage: dict[str, tuple[Usage, Usage]] = field(default_factory=dict)


class Scenario:
    """The job's index picks its store, its backends, model and domains, and whether one trainer rank is spared."""

    def __init__(self, supervisor, folder, seed, index):
        self.etcd, self.ucx, self.steady = index % 2 == 1, index % 5 in (2, 3), index % 3 == 1
        self.small_tensors, self.domains = 3000 * (index % 7 == 5), index % 4 in (0, 3)
        # A list for each tensor may be cached later on.
        self._slack = _SLACK._replace(objects=_SLACK.objects + self.small_tensors)
        self.outcome = Outcome()
        self._supervisor, self._folder = supervisor, folder
        self._random = random.Random(f"{seed} {index}")
        self._auto = ["shm", *["nixl"] * (index % 5 == 4), "tcp", *["ucx"] * self.ucx]

    def __str__(self):
        extras = ["domains"] * self.domains + [f"{self.small_tensors} small tensors"] * bool(
            self.small_tensors
        )
        return ", ".join(["three-node etcd" if self.etcd else "coordinator", *self._auto, *extras])

    def run(self, faults):
        with Network() as network, contextlib.ExitStack() as stack:
            stack.enter_context(network.add().entered())  # from here the driver asks etcd for its leader
            self._hosts = [network.add() for _ in range(5)]
            stores = [network.add() for _ in range(3 if self.etcd else 1)]
            etcd = None
            if self.etcd:
                hosts, prefixes = [h.ip for h in stores], [h.prefix for h in stores]
                etcd = stack.enter_context(Etcd(hosts=hosts, prefixes=prefixes, election_ms=500))
            url = etcd.url() if etcd else f"tcp://{stores[0].ip}:7400"
            self._job = job = Job(self._supervisor, self._folder, url, self._random)
            self.outcome.counts, job.small_tensors = job.counts, self.small_tensors
            job.domains = {host: f"rack {at % 2}" for at, host in enumerate(self._hosts) if self.domains}
            stack.callback(self._supervisor.kill_all)
            if not etcd:
                job.add_coordinator(stores[0])
            self._start_trainer(2)
            witness = job.add(Spec("witness", "witness", 0, 1, self._auto), self._hosts[0])
            spared = [witness, *job.trainers[:1] * self.steady]
            injector = Faults(
                job, network, self._hosts, stores, etcd, spared, self._start_trainer, self._random
            )
            self.outcome.faults = injector.counts
            try:
                self._play(injector, spared, faults)
            except Violation:
                job.dump_stacks()
                raise

    def _play(self, injector, spared, faults):
        job = self._job
        self._wait(lambda: job.counts["applies"] >= 6, "the first versions did not arrive")
        self._settle()
        before = {slot: self._weigh(slot) for slot in spared}
        others = self._start_groups()
        self._settle()
        while (left := faults - injector.counts.total()) > 0:
            self._burst(injector, min(left, self._random.randint(4, 11)))
        for slot in others:
            self._check_rejoins(slot)
            job.remove(slot)
        self._check_flat(before)
        for slot in job.trainers:
            slot.child.send(["finish"])
            slot.busy = True
        self._wait(lambda: spared[0].finished and not any(s.member for s in job.slots), "closing did not end")

    def _start_trainer(self, size):
        for rank in range(size):
            self._job.add(Spec(f"trainer {rank}", None, rank, size, self._auto), self._hosts[rank])

    def _start_groups(self):
        """Two layouts, each with a group that polls and a group that syncs."""
        far = ["ucx", "tcp"] if self.ucx else ["tcp"]
        groups = [
            ("fixed-sync", False, "sync", self._auto, [1, 1]),
            ("fixed-poll", False, "poll", far, [2, 3]),
            ("elastic-poll", True, "poll", self._auto, [4, 0, 1]),
            ("elastic-sync", True, "impatient", self._auto, [3, 4, 1]),
        ]
        specs = [
            (Spec(f"{group} {rank}", group, rank, len(hosts), backend, elastic, style), host)
            for group, elastic, style, backend, hosts in groups
            for rank, host in enumerate(hosts)
        ]
        specs.append((Spec("elastic-sync spare", "elastic-sync", None, 3, self._auto, True, "sync"), 2))
        return [self._job.add(spec, self._hosts[host]) for spec, host in specs]

    def _burst(self, injector, count):
        job = self._job
        job.publishing = True
        with injector.sparing_the_source() if job.counts["bursts"] % 2 else contextlib.nullcontext():
            for _ in range(count):
                job.run_until(lambda: False, self._random.choice([0, 0, 0.05, 0.2, 0.5]))
                injector.inject()
        # Without a later version to hide it, a lost wake-up shows as a hang.
        job.run_until(lambda: job.calm, self._random.choice([0.5, 2, HANG, HANG]))
        job.publishing = False
        self._wait(lambda: job.calm, "a fault was not repaired")
        self.outcome.settling.append(self._settle())
        job.counts["bursts"] += 1

    def _settle(self):
        job, started = self._job, time.monotonic()
        job.publishing = False
        self._wait(lambda: job.calm and not job.unsettled(), "the job did not settle")
        log.info("SETTLED")
        return time.monotonic() - started

    def _wait(self, done, problem):
        if not self._job.run_until(done, HANG):
            raise Violation("\n  ".join([f"hang: {problem} within {HANG:g} s", *self._job.unsettled()]))

    def _check_rejoins(self, slot):
        """A process that was dropped and has entered again keeps nothing from the subscribers before."""
        if len(left := slot.after_leaving) > 1 and left[-1].exceeds(left[0], self._slack):
            raise Violation(f"leak: after closing each of its subscribers, {slot.name} had {left}")

    def _check_flat(self, before):
        """With the job back to what it was at first, those who saw it all must hold what they held then."""
        job = self._job
        if len(job.trainers) != 2:
            for slot in job.trainers:
                job.remove(slot)
            self._start_trainer(2)
        job.publishing, applies = True, job.counts["applies"]
        # Enough for the trainer to give back a third snapshot, which a reader on its host has mapped.
        self._wait(lambda: job.counts["applies"] >= applies + 12, "the last versions did not arrive")
        self._settle()
        for slot, then in before.items():
            deadline = time.monotonic() + HANG  # idle threads and links take a while to end
            while (now := self._weigh(slot)).exceeds(then, self._slack):
                if time.monotonic() > deadline:
                    held = leaks.descriptors(slot.child.pid)
                    raise Violation(f"leak: {slot.name} went from {then} to {now}, and has open {held}")
                job.run_until(lambda: False, 1)
            self.outcome.usage[slot.name] = then, now

    def _weigh(self, slot):
        slot.usage = None
        slot.child.send(["weigh"])
        self._wait(lambda: slot.usage, f"{slot.name} did not answer")
        return slot.usage
