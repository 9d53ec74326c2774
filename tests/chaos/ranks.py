"""What the processes run. They use the public API as an application would, and report what happens to them."""

import asyncio
import collections
import contextlib
import ctypes
import faulthandler
import functools
import gc
import logging
import os
import queue
import random
import signal
import threading
import time

import msgspec
import torch

from bench.hosts import enter
from resilience import Dropped, GroupChanged, RunFinished
from rl_bridge import blocking
from tests.chaos.leaks import usage
from tests.fault_points import arm, freeze
from transport import PeerLost

from . import weights

LEASE = 2.0
_POLL_EVERY = 0.04
_TICK = 0.2
log = logging.getLogger("chaos")


class Spec(msgspec.Struct):
    name: str
    group: str | None  # None for the trainer
    rank: int | None
    world_size: int
    backend: list[str]
    elastic: bool = False
    style: str = "sync"  # or "poll", or "impatient" for a sync that keeps timing out
    domain: str | None = None
    small_tensors: int = 0


class _Process:
    def __init__(self, parent, name, host, folder, small_tensors=0):
        enter(host)
        self.usage = functools.partial(usage, fragmented=bool(small_tensors))
        torch.set_num_threads(1)
        os.chdir(os.environ["TMPDIR"])
        self.commands, self.trap, self.discard = queue.SimpleQueue(), None, None
        self._in_call = False
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        self._parent, self._sending = parent, threading.Lock()
        self._stacks = open(f"{folder}/stacks", "a")  # noqa: SIM115
        faulthandler.enable(self._stacks)
        faulthandler.register(signal.SIGUSR1, self._stacks)
        logging.basicConfig(
            filename=f"{folder}/log", level=logging.INFO, format=f"%(created).3f {name}: %(message)s"
        )
        errors = logging.Handler()
        # A damaged delta is fetched again, but no fault here corrupts bytes, so it would hide a bug.
        errors.addFilter(lambda record: record.levelno >= logging.ERROR or "damaged" in record.getMessage())
        errors.emit = lambda record: self.tell("error", errors.format(record))
        logging.root.addHandler(errors)
        threading.excepthook = lambda raised: log.error("a thread has failed", exc_info=raised.exc_value)
        threading.Thread(target=self._listen, daemon=True).start()
        self._instrument()

    def _instrument(self):
        """Arm the trap in transfers, and let weights this small be relayed too."""
        arm("chunk.moving", lambda _: self.spring("transfer"))
        arm("one_sided.before_read", lambda _: self.spring("transfer"))
        arm("relay.chain", lambda chain: setattr(chain, "least_bytes", 1))
        arm(
            "relay.ended",
            lambda whole: self.tell("count", "reads from a relay" if whole else "relays given up"),
        )
        arm("member.returning", lambda: self.tell("returning"))

    def tell(self, *event):
        with self._sending:
            self._parent.send(event)

    def spring(self, where):
        """Stop dead at this very point, for the driver to kill or to leave frozen."""
        if self.trap == where:
            self.trap = None
            self.tell("trapped", where)
            freeze()

    def interruptible(self, call, *args, **kwargs):
        """Ctrl-C gets through only in here, since it is not this harness that is under test."""
        try:
            self._in_call = True
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            return call(*args, **kwargs)
        finally:
            self._in_call = False
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

    def _press_ctrl_c(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(random.uniform(0.002, 0.05))
            if self._in_call:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def _fork(self):
        """As a data loader does. The child stays until the driver kills it."""
        if not (pid := os.fork()):
            self._parent._pipe.close()
            os.kill(os.getpid(), signal.SIGSTOP)
            os._exit(0)
        threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()
        self.tell("forked", pid)

    def _listen(self):
        """Also notices when this process has spent half a lease without a processor, which excuses a drop."""
        last, waits = time.monotonic(), {}
        recent = collections.deque(maxlen=int(LEASE / _TICK))
        while True:
            if self._parent.poll(_TICK):
                match self._parent.recv():
                    case ["trap", where]:
                        self.trap = where
                        self.tell("armed", where)
                    case ["hold the GIL", seconds]:
                        ctypes.PyDLL(None).usleep(int(seconds * 1e6))
                        self.tell("woken")
                    case ["fork"]:
                        self._fork()
                    case ["ctrl-c", seconds]:
                        threading.Thread(target=self._press_ctrl_c, args=(seconds,), daemon=True).start()
                    case ["discard", how]:
                        self.discard = how
                    case ["weigh"]:
                        self.tell("weighed", self.usage())
                    case ["tasks"]:
                        self._dump_tasks()
                    case command:
                        self.commands.put(command)
            now, before, waits = time.monotonic(), waits, _waits_for_a_core()
            recent.append(sum(seconds - before.get(thread, 0) for thread, seconds in waits.items()))
            if (stall := max(now - last, sum(recent))) > LEASE / 2:
                self.tell("stalled", stall)
                recent.clear()
            last = now

    def _dump_tasks(self):
        for task in [o for o in gc.get_objects() if type(o) is asyncio.Task and not o.done()]:
            frames, step = [], task.get_coro()
            while frame := getattr(step, "cr_frame", None):
                frames.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
                step = step.cr_await
            print("task", " > ".join(frames), file=self._stacks)
        self._stacks.flush()

    def as_member(self, work):
        """Run one publisher or subscriber. A drop ends it, and the process lives on.

        Not a context manager, in whose exit the error's frames would still hold the subscriber and its weights.
        """
        try:
            work()
        except Dropped as error:
            self.tell("dropped", str(error))
        self.tell("left", self.usage())


def _waits_for_a_core():
    """The seconds that each thread has been runnable and not running, by the kernel's count."""
    waits = {}
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as counts:
            waits[thread] = int(counts.read(100).split()[1]) / 1e9
    return waits


def coordinate(parent, host, folder, address):
    process = _Process(parent, "coordinator", host, folder)
    with blocking.Coordinator(address):
        process.tell("entered")
        process.commands.get()


def train(parent, host, folder, url, spec: Spec):
    """The driver stands in for the trainer's own collectives: it starts each step, and each new run."""
    process = _Process(parent, spec.name, host, folder, spec.small_tensors)
    weights.add_small_tensors(spec.small_tensors)
    options = {"rank": spec.rank, "world_size": spec.world_size, "backend": spec.backend, "lease": LEASE}
    delta = spec.rank % 2 == 1 or "auto"  # under "auto", readers on its host map its snapshots

    def publish():
        with blocking.Publisher(url, delta=delta, domain=spec.domain, **options) as publisher:
            process.tell("entered")
            _train(process, publisher)

    while True:
        if process.commands.get() == ["enter"]:
            process.as_member(publish)


def _train(process, publisher):
    update = None
    while True:
        with contextlib.suppress(queue.Empty):
            match process.commands.get(timeout=_TICK):
                case ["publish", run, version]:
                    shards = weights.published(publisher.rank, publisher.world_size, run, version)
                    update = _publish(process, publisher, shards, version)
                    weights.overwrite(shards, -1)  # they are the trainer's again
                    process.tell("published")
                    if update is None:
                        process.tell("lost")
                    continue
                case ["finish"]:
                    return publisher.finish()
        publisher.wait_for(0)  # raises if this rank was dropped
        if update:
            with contextlib.suppress(TimeoutError, KeyboardInterrupt):
                try:
                    log.info("%s", process.interruptible(update.wait, 0.01, min_groups=0))
                except PeerLost as error:
                    log.info("%s", error)
                    process.tell("lost")
                process.tell("reported")
                update = None


def _publish(process, publisher, shards, version):
    """None if Ctrl-C came when the version was out already."""
    try:
        return process.interruptible(publisher.publish, shards, version)
    except KeyboardInterrupt:
        process.tell("count", "calls ended by Ctrl-C")
    with contextlib.suppress(ValueError):  # versions must rise
        return publisher.publish(shards, version)


def generate(parent, host, folder, url, spec: Spec):
    weights.add_small_tensors(spec.small_tensors)
    process = _Process(parent, spec.name, host, folder, spec.small_tensors)
    with contextlib.suppress(RunFinished):
        while True:
            process.as_member(lambda: _Generator(process, url, spec).run())
    process.tell("left", process.usage())
    process.tell("finished")
    process.commands.get()


class _Generator:
    def __init__(self, process, url, spec):
        self._process, self._spec = process, spec
        self._holds = self._same_layout = None
        self._polls = self._fetched = 0
        self._subscriber = blocking.Subscriber(
            url,
            self._allocate if spec.elastic else weights.blank(spec.rank, spec.world_size),
            group=spec.group,
            rank=spec.rank,
            world_size=spec.world_size,
            backend=spec.backend,
            lease=LEASE,
            domain=spec.domain,
            on_apply=self._applied,
        )

    def run(self):
        with self._subscriber as subscriber:
            self._process.tell("entered")
            self._due = time.monotonic()
            try:
                while True:
                    try:
                        self._step(subscriber)
                    except GroupChanged:
                        self._process.tell("refused", self._view())
                        self._polls = 0
                        self._verify("after GroupChanged")
            except Dropped:
                self._verify("after Dropped")
                raise

    def _discard(self, subscriber):
        how, self._process.discard = self._process.discard, None
        if subscriber.weights:
            weights.overwrite(subscriber.weights, 0)
            self._holds = None
        if how == "invalidate":
            subscriber.invalidate()
        self._process.tell("discarded", how)

    def _step(self, subscriber):
        if self._process.discard:
            self._discard(subscriber)
        if self._spec.style != "poll":
            try:
                timeout = 0.3 if self._spec.style == "impatient" else None
                self._process.interruptible(subscriber.sync, timeout=timeout)
            except KeyboardInterrupt:
                self._process.tell("count", "calls ended by Ctrl-C")
                self._verify("after Ctrl-C")
            except TimeoutError as error:
                self._process.tell("waiting", str(error))
                self._verify("after a timeout")
            return
        # Ranks keep in step by the clock, and one that was held up makes the calls that it has missed.
        self._due += _POLL_EVERY
        time.sleep(max(0, self._due - time.monotonic()))
        with contextlib.suppress(PeerLost):
            staged = subscriber.poll()
            self._polls += 1
            if staged:
                self._process.spring("staged")
                self._verify("before apply")
                staged.apply()

    def _allocate(self, view):
        self._process.spring("reshard")
        return weights.blank(view.rank, view.world_size)

    def _view(self):
        """Only to know whose reports to compare. A fixed group has no public name for its epoch."""
        return self._subscriber._inner._front.core._offer.view

    def _applied(self, version):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        subscriber = self._subscriber
        self._holds = weights.run_of(subscriber.weights), version
        self._verify("on apply")
        statistics = subscriber.statistics()
        backends = sorted({peer.backend for peer in statistics.peers if not peer.sending})
        nbytes = sum(shard.tensor.nbytes for shard in subscriber.weights.values())
        seat = subscriber.rank, subscriber.world_size
        self._process.tell("applied", self._view(), *seat, self._holds, self._polls, nbytes, backends)
        if (
            self._same_layout is subscriber.weights
            and 0 < statistics.bytes_fetched - self._fetched < 0.8 * nbytes
        ):
            self._process.tell("count", "applies from deltas")
        self._polls, self._fetched, self._same_layout = 0, statistics.bytes_fetched, subscriber.weights
        self._process.spring("apply")

    def _verify(self, when):
        subscriber = self._subscriber
        if self._holds is None:
            return
        seat = subscriber.rank, subscriber.world_size
        wrong = weights.differences(subscriber.weights, *seat, *self._holds)
        if wrong or subscriber.version != self._holds[1]:
            problem = f"{when}, (run, version) {self._holds} has wrong elements {wrong}"
            run, version = self._holds
            for other in (run, version - 1), (run, version + 1), (run - 1, version):
                log.info("against %s: %s", other, weights.differences(subscriber.weights, *seat, *other))
            log.info("its record: %s", subscriber._inner._front.core.membership.recorder.events()[:40])
            self._process.tell("wrong", f"{problem}, and subscriber.version is {subscriber.version}")
