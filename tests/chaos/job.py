"""One job under test: its hosts, its store, and its processes, which are replaced as an orchestrator would."""

import heapq
import itertools
import logging
import os
import signal
import time
from collections import Counter
from multiprocessing.connection import wait

import msgspec

from rl_bridge._tools.procs import ChildError
from tests.chaos.ledger import Applied, Ledger, Violation
from tests.chaos.ranks import LEASE, Spec

from . import leaks, ranks

log = logging.getLogger("chaos")
_STEP = 0.15  # seconds between versions


class Slot:
    """A place in the job. A process fills it, and after a kill another one."""

    def __init__(self, spec, host):
        self.spec, self.host, self.name = spec, host, spec.name
        self.child = self.member = self.applied = self.trapped = self.usage = self.forked = None
        self.busy = self.reported = self.disarmed = self.finished = self.awake = False
        self.excuses = 0  # faults in progress that may get it dropped
        self.excused_until = self.starved_until = 0.0  # till when a drop has an explanation
        self.waiting = ""
        self.after_leaving = []

    def signal(self, number):
        os.kill(self.child.pid, number)


class Job:
    def __init__(self, supervisor, folder, url, random):
        self.slots, self.counts = [], Counter()
        self.coordinator = None
        self.small_tensors, self.domains = 0, {}
        self.cuts = []  # the partitions in progress
        self.publishing = True
        self.stamp = (1, 0)  # the last that was given to the trainer
        self._supervisor, self._folder, self._url, self._random = supervisor, folder, url, random
        self._ledger = Ledger()
        self._timers, self._serial = [], itertools.count()
        self._run_broken = self._run_applied = False
        self._step_owed = True
        self._next_step = 0.0

    @property
    def trainers(self):
        return [slot for slot in self.slots if slot.spec.group is None]

    @property
    def running(self):
        return [slot for slot in (*self.slots, self.coordinator) if slot and slot.child]

    def add(self, spec, host):
        spec.small_tensors, spec.domain = self.small_tensors, self.domains.get(host)
        self.slots.append(slot := Slot(spec, host))
        self.start(slot)
        return slot

    def add_coordinator(self, host):
        self.coordinator = Slot(Spec("coordinator", "", None, 0, []), host)
        self.start(self.coordinator)

    def start(self, slot):
        if slot is self.coordinator:
            function, args = ranks.coordinate, [self._url]
        else:
            function, args = ranks.generate if slot.spec.group else ranks.train, [self._url, slot.spec]
        # NIXL would otherwise read these processes' memory directly, past every cut and partition.
        env = {"UCX_TLS": "tcp"} if "nixl" in slot.spec.backend else {}
        slot.child = self._supervisor.start(
            slot.name, function, slot.host.path, str(self._folder), *args, env=env
        )
        slot.after_leaving = []

    def kill(self, slot):
        slot.child.kill()
        while slot.child._inbox:
            self._hear(slot, msgspec.msgpack.decode(slot.child._inbox.popleft()))
        slot.child = None
        self._lose(slot)

    def remove(self, slot):
        self.kill(slot)
        self.slots.remove(slot)

    def _lose(self, slot):
        slot.member = slot.applied = None
        slot.busy = False
        self._run_broken |= slot.spec.group is None

    # Time

    def schedule(self, steps):
        """Run a generator that yields the seconds to wait before its next step."""
        if (delay := next(steps, None)) is not None:
            heapq.heappush(self._timers, (time.monotonic() + delay, next(self._serial), steps))

    @property
    def calm(self):
        return not self._timers

    def run_until(self, done, timeout):
        deadline = time.monotonic() + timeout
        while not done():
            if time.monotonic() > deadline:
                return False
            while self._timers and self._timers[0][0] <= time.monotonic():
                self.schedule(heapq.heappop(self._timers)[2])
            self._train()
            pipes = {slot.child._pipe: slot for slot in self.running}
            for pipe in wait(list(pipes), 0.02):
                slot = pipes[pipe]
                try:
                    slot.child._read()
                    event = slot.child.recv(timeout=0)
                except ChildError as error:
                    slot.child = None
                    raise Violation(f"error: {error}\n{error.trace}") from None
                self._hear(slot, event)
        return True

    def _train(self):
        """One step on all ranks at a time. After a loss they resume together, often from an earlier number."""
        trainers = self.trainers
        if not trainers or any(slot.busy or not slot.child for slot in trainers):
            return
        if absent := [slot for slot in trainers if not slot.member]:
            for slot in absent:
                self._command(slot, "enter")
            return
        run, version = self.stamp
        if self._run_broken:
            # Until a run has had a version, ranks that restart are still forming it, and numbers must rise.
            run, version = run + 1, max(0, version - self._random.randrange(8) * self._run_applied)
            self._run_broken = self._run_applied = False
            self.counts["runs"] += 1
        elif not ((self.publishing or self._step_owed) and self._step_due()):
            return
        self.stamp, self._next_step, self._step_owed = (run, version + 1), time.monotonic() + _STEP, False
        self._ledger.published.add(self.stamp)
        self.counts["versions"] += 1
        log.info("publish %s", self.stamp)
        for slot in trainers:
            self._command(slot, "publish", *self.stamp)

    def _step_due(self):
        """On a slow machine, versions that no group can keep up with would only starve them all."""
        followers = {s.spec.group for s in self.slots if s.applied and s.applied.stamp == self.stamp}
        return time.monotonic() > self._next_step + 3 * _STEP * (len(followers) < 2)

    def _command(self, slot, *command):
        slot.busy, slot.reported = True, False
        slot.child.send(command)

    # What the processes say

    def _hear(self, slot, event):
        match event:
            case ["entered"]:
                slot.member, slot.busy = f"{slot.name} #{next(self._serial)}", False
                log.info("%s has entered", slot.member)
            case ["published"]:
                slot.busy = slot.reported = False
            case ["lost"]:  # as the error says, publish again
                self._step_owed |= not slot.busy
            case ["reported"]:
                slot.reported = not slot.busy
            case ["applied", view, rank, world_size, stamp, polls, nbytes, backends]:
                slot.applied = Applied(view, rank, world_size, tuple(stamp), polls)
                log.info("%s: %s", slot.member, slot.applied)
                self._ledger.applied(slot.member, slot.applied)
                self._run_applied |= stamp[0] == self.stamp[0]
                self.counts.update({"applies": 1, "bytes verified": nbytes})
                self.counts["applies in a shrunken group"] += world_size < slot.spec.world_size
                self.counts.update(f"applies with a link over {backend}" for backend in backends)
            case ["refused", view]:
                self._ledger.refused(slot.member, view)
            case ["wrong", problem]:
                raise Violation(f"wrong weights: {slot.name}: {problem}")
            case ["count", what]:
                self.counts[what] += 1
            case ["error", text]:
                raise Violation(f"error: {slot.name} logged: {text}")
            case ["stalled", seconds]:
                if not self._excused(slot):
                    log.info("%s was starved for %.1f s", slot.name, seconds)
                    slot.starved_until = time.monotonic() + 3 * LEASE
            case ["dropped", reason]:
                self._lose(slot)
                self.schedule(self._judge_drop(slot, reason))
            case ["returning"]:
                self.counts["members that joined again by themselves"] += 1
                self.schedule(self._judge_drop(slot, "it had to join again"))
            case ["woken"]:
                slot.awake = True
            case ["forked", pid]:
                slot.forked = pid
            case ["discarded", how]:
                slot.awake, slot.applied = True, None
                self._step_owed |= how == "silently"
            case ["left", usage]:
                slot.after_leaving.append(leaks.Usage(*usage))
                slot.member = None
            case ["weighed", usage]:
                slot.usage = leaks.Usage(*usage)
            case ["trapped", where]:
                slot.trapped = where
            case ["armed", where]:
                slot.disarmed = where is None
            case ["waiting", why]:
                slot.waiting = why
            case ["finished"]:
                slot.finished = True

    def _excused(self, slot):
        cut_off = any(slot.host in affected for *_, affected in self.cuts)
        return cut_off or slot.excuses > 0 or time.monotonic() < slot.excused_until

    def _judge_drop(self, slot, reason):
        excused, when = self._excused(slot), time.monotonic()
        yield 0.3  # for its report of a stall, which comes from another thread
        if excused:
            self.counts["drops after a freeze or a partition"] += 1
        elif when < slot.starved_until:
            self.counts["drops of a starved process"] += 1
        else:
            raise Violation(f"unjust drop: {slot.name} was running and reachable, and yet: {reason}")

    def unsettled(self):
        """What is still to happen before every group, at full size, holds the trainer's last version."""
        problems = [f"{slot.name} has not entered" for slot in self.slots if not slot.member]
        problems += [f"{slot.name} has no report" for slot in self.trainers if slot.busy or not slot.reported]
        problems += ["the last version was lost"] * self._step_owed
        for group, size in {s.spec.group: s.spec.world_size for s in self.slots if s.spec.group}.items():
            slots = [slot for slot in self.slots if slot.spec.group == group]
            views = Counter(s.applied.view for s in slots if s.applied and s.applied.stamp == self.stamp)
            if size not in views.values():
                problems += [f"{s.name} lacks {self.stamp}: {s.applied} {s.waiting}" for s in slots]
        return problems

    def dump_stacks(self):
        for slot in self.running:
            with (self._folder / "stacks").open("a") as stacks:
                print(f"\n=== {slot.name} (process {slot.child.pid})", file=stacks)
            slot.signal(signal.SIGCONT)
            slot.signal(signal.SIGUSR1)
            slot.child.send(["tasks"])
            time.sleep(0.5)
