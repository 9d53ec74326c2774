"""The experiments. Each returns seconds, round by round, after a warm-up round that it leaves out."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from .... import blocking
from ...procs import Child, Supervisor
from ..sync.workload import Workload
from . import ranks
from .checkpoint import Checkpoint
from .ranks import Order, Seat, Timing

_NOTICE = 0.05  # seconds for the ranks to begin waiting
_HEALTHY = 2  # groups
_WARM_UP = 3  # syncs, after which every snapshot's memory has been touched


class Recovery(msgspec.Struct):
    """From the SIGKILL, or for a first sync from when its ranks are told to join."""

    noticed: float  # The first rank begins to allocate.
    applied: float  # The last rank has its weights.
    served: float
    token: int | None
    bytes_fetched: list[int]

    @classmethod
    def of(cls, start: float, timings: Sequence[Timing]) -> "Recovery":
        return cls(
            min(timing.allocating for timing in timings) - start,
            max(timing.applied for timing in timings) - start,
            max(timing.served for timing in timings) - start,
            timings[0].token,
            [timing.bytes_fetched for timing in timings],
        )


@dataclass
class Job:
    """A coordinator, and trainer ranks that have published the checkpoint as version 0."""

    supervisor: Supervisor
    checkpoint: Checkpoint
    url: str
    backend: str
    trainers: list[Child]
    version: int = 0

    def deaths(self, world_size: int, rounds: int, *, decodes: bool) -> list[Recovery]:
        """Rank 0 dies: it leads the group, and without it every survivor's shard moves."""
        name, survivors, results = f"elastic {decodes}", list[Child](), []
        for _ in range(1 + rounds):
            new = self._start(name, range(1 if survivors else world_size), world_size, decodes=decodes)
            _ask(new, Order("enter", group=name))
            doomed, *survivors = everyone = new + survivors
            _ask(everyone, Order("sync", self.version, world_size=world_size))
            _ask(everyone, Order("verify", self.version))
            _tell(survivors, Order("sync", self.version, world_size=world_size - 1))
            time.sleep(_NOTICE)
            start = time.monotonic()
            doomed.kill()
            results.append(Recovery.of(start, [rank.recv(Timing) for rank in survivors]))
            _ask(survivors, Order("verify", self.version))
        _kill(survivors)
        return results[1:]

    def first_syncs(self, world_size: int, rounds: int) -> list[Recovery]:
        """New subscribers in processes that are as warm as survivors are."""
        group, results = self._start("new", range(world_size), world_size), []
        for index in range(1 + rounds):
            start = time.monotonic()
            _tell(group, Order("enter", group=f"new {index}"))
            _tell(group, Order("sync", self.version, world_size=world_size))
            _hear(group)
            results.append(Recovery.of(start, _hear(group, Timing)))
            _ask(group, Order("verify", self.version))
            _ask(group, Order("leave"))
        _kill(group)
        return results[1:]

    def beside_a_frozen_group(self, rounds: int) -> tuple[list[float], list[float]]:
        """Syncs of the healthy groups alone, half before and half after those beside a frozen one."""
        healthy = [rank for index in range(_HEALTHY) for rank in self._group(f"healthy {index}")]
        alone = [self._sync(healthy) for _ in range(_WARM_UP + rounds)][_WARM_UP:]
        victim = self._group("frozen")
        _ask(victim, Order("fetch", self.version))  # It freezes with a snapshot on loan.
        for rank in victim:
            os.kill(rank.pid, signal.SIGSTOP)
        beside = [self._sync(healthy) for _ in range(2 * rounds)]
        _kill(victim)
        alone += [self._sync(healthy) for _ in range(1 + rounds)][1:]
        _kill(healthy)
        return alone, beside

    def _group(self, name: str) -> list[Child]:
        group = self._start(name, range(1), 1)
        _ask(group, Order("enter", group=name))
        return group

    def _sync(self, generators: list[Child]) -> float:
        self.version += 1
        _ask(self.trainers, Order("change", self.version))
        _tell(generators, Order("sync", self.version, world_size=1))
        start = min(_ask(self.trainers, Order("publish"), float))
        seconds = Recovery.of(start, _hear(generators, Timing)).applied
        _ask(generators, Order("verify", self.version))
        return seconds

    def _start(self, name: str, numbers: range, world_size: int, *, decodes: bool = False) -> list[Child]:
        seats = [Seat(self.url, self.backend, rank, world_size, decodes) for rank in numbers]
        group = [self.supervisor.start(f"{name} {s.rank}", ranks.generate, s, self.checkpoint) for s in seats]
        _hear(group)
        return group


@contextlib.contextmanager
def job(supervisor: Supervisor, workload: Workload, checkpoint: Checkpoint, backend: str) -> Iterator[Job]:
    with blocking.Coordinator("127.0.0.1:0") as coordinator:
        try:
            seats = [Seat(coordinator.url, backend, r, workload.trainers) for r in range(workload.trainers)]
            trainers = [supervisor.start(f"trainer {s.rank}", ranks.train, s, workload) for s in seats]
            _ask(trainers, Order("publish"))
            yield Job(supervisor, checkpoint, coordinator.url, backend, trainers)
        finally:
            supervisor.kill_all()


def relaunch(checkpoint: Checkpoint, world_size: int, preloaded: Supervisor | None = None) -> Recovery:
    """Each rank is a new interpreter, or else a fork of one that has done the imports. Nothing is torn down."""
    with contextlib.ExitStack() as stack:
        meeting = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='rl-bridge-bench-'))}/store"
        start = time.monotonic()
        hosts = [preloaded or stack.enter_context(Supervisor()) for _ in range(world_size)]
        group = [
            host.start(f"relaunched {rank}", ranks.relaunch, rank, world_size, checkpoint, meeting)
            for rank, host in enumerate(hosts)
        ]
        result = Recovery.of(start, _hear(group, Timing))
        _kill(group)
        return result


def _tell(children: Sequence[Child], order: Order) -> None:
    for child in children:
        child.send(order)


def _hear(children: Sequence[Child], kind: Any = Any) -> list[Any]:
    return [child.recv(kind) for child in children]


def _ask(children: Sequence[Child], order: Order, kind: Any = Any) -> list[Any]:
    _tell(children, order)
    return _hear(children, kind)


def _kill(children: Sequence[Child]) -> None:
    for child in children:
        child.kill()
