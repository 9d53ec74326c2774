"""The experiments. Each returns seconds, round by round, after a warm-up round that it leaves out."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence

import msgspec

from ...procs import Child, Supervisor, ask, gather, kill, reference, tell
from ...ranks import meeting_file
from ..harness import WARM_UP, Bench
from ..sync import measure as syncs
from ..sync.ours import bridge
from ..sync.rank import Job, Rank
from ..sync.workload import Workload
from . import ranks
from .ranks import Elastic, Timing

_NOTICE = 0.05  # seconds for the ranks to begin waiting
_HEALTHY = 2  # groups
_LEASE = 60  # Only a closed connection tells of a death, and a frozen rank stays a member.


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


class Experiments:
    """On a job whose trainer ranks have published the checkpoint as version 0."""

    def __init__(self, bench: Bench, url: str, workload: Workload, backend: str) -> None:
        self._bench, self._version = bench, 0
        trainers_only = msgspec.structs.replace(workload, generators=0)
        self._job = Job(trainers_only, reference(bridge), url, {"backend": backend, "lease": _LEASE})
        self._trainers = syncs.start(bench, self._job)
        ask(self._trainers, Rank.sync, self._version)

    def deaths(self, world_size: int, *, decodes: bool) -> list[Recovery]:
        """Rank 0 dies: it leads the group, and without it every survivor's shard moves."""
        name, survivors, results = f"elastic {decodes}", list[Child](), []
        for _ in range(1 + self._bench.rounds):
            new = self._start(name, 1 if survivors else world_size, world_size, decodes=decodes)
            ask(new, Elastic.join, name)
            doomed, *survivors = everyone = new + survivors
            ask(everyone, Elastic.sync, self._version, world_size)
            ask(everyone, Elastic.verify, self._version)
            recovering = tell(survivors, Elastic.sync, self._version, world_size - 1)
            time.sleep(_NOTICE)
            start = time.monotonic()
            doomed.kill()
            results.append(Recovery.of(start, recovering()))
            ask(survivors, Elastic.verify, self._version)
        kill(survivors)
        return results[1:]

    def first_syncs(self, world_size: int) -> list[Recovery]:
        """New subscribers in processes that are as warm as survivors are."""
        group, results = self._start("new", world_size, world_size), []
        for index in range(1 + self._bench.rounds):
            start = time.monotonic()
            joining = tell(group, Elastic.join, f"new {index}")
            syncing = tell(group, Elastic.sync, self._version, world_size)
            joining()
            results.append(Recovery.of(start, syncing()))
            ask(group, Elastic.verify, self._version)
            ask(group, Elastic.leave)
        kill(group)
        return results[1:]

    def beside_a_frozen_group(self) -> tuple[list[float], list[float]]:
        """Syncs of the healthy groups alone, half before and half after those beside a frozen one."""
        rounds = self._bench.rounds
        healthy = [self._group_of_one(f"healthy {index}") for index in range(_HEALTHY)]
        alone = [self._sync(healthy) for _ in range(WARM_UP + rounds)][WARM_UP:]
        victim = self._group_of_one("frozen")
        ask([victim], Elastic.fetch, self._version)  # It freezes with a snapshot on loan.
        os.kill(victim.pid, signal.SIGSTOP)
        beside = [self._sync(healthy) for _ in range(2 * rounds)]
        victim.kill()
        alone += [self._sync(healthy) for _ in range(1 + rounds)][1:]
        kill(healthy)
        return alone, beside

    def _group_of_one(self, name: str) -> Child:
        ask(group := self._start(name, 1, 1), Elastic.join, name)
        return group[0]

    def _sync(self, generators: list[Child]) -> float:
        self._version += 1
        ask(self._trainers, Rank.change, self._version)
        ask(self._trainers, Rank.rest)
        syncing = tell(generators, Elastic.sync, self._version, 1)
        start = min(span.start for span in ask(self._trainers, Rank.sync, self._version))
        seconds = Recovery.of(start, syncing()).applied
        ask(generators, Elastic.verify, self._version)
        return seconds

    def _start(self, name: str, count: int, world_size: int, *, decodes: bool = False) -> list[Child]:
        """The first `count` ranks of a group."""
        start = self._bench.supervisor.start
        group = [start(f"{name} {r}", Elastic, self._job, r, world_size, decodes) for r in range(count)]
        gather(group)
        return group


def relaunch(workload: Workload, world_size: int, preloaded: Supervisor | None = None) -> Recovery:
    """Each rank is a new interpreter, or else a fork of one that has done the imports. Nothing is torn down."""
    with meeting_file() as meeting, contextlib.ExitStack() as stack:
        start = time.monotonic()
        hosts = [preloaded or stack.enter_context(Supervisor()) for _ in range(world_size)]
        group = [
            host.start(f"relaunched {rank}", ranks.relaunch, rank, world_size, workload, meeting)
            for rank, host in enumerate(hosts)
        ]
        result = Recovery.of(start, gather(group, Timing))
        kill(group)
        return result
