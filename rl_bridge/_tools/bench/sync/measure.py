"""Runs one way of syncing in fresh processes, round by round."""

import statistics
import tempfile
import time
from collections.abc import Sequence

import msgspec

from ...procs import Child, ask, gather, reference, stop, tell
from ..harness import WARM_UP, Bench
from ..memory import charges
from .rank import Job, Method, Rank
from .workload import Workload

_NOTICE = 0.003  # seconds for every rank to have heard when to begin


class Run(msgspec.Struct):
    """Times are in seconds. The lists by rank have the trainers first."""

    tensors: int
    nbytes: int
    warm_up: list[float]
    rounds: list[float]  # From the first trainer's start to the last generator's end.
    blocked: list[float]  # Medians by rank.
    afterwards: list[float]  # Processor time between a sync and rest. Medians by rank.
    local_copy: list[float]  # Medians by rank, with `costs`.
    shard_bytes: list[int]
    extra_bytes: list[int]  # The most after any round, by rank, with `costs`.
    recording: list[float]  # Processor time in the flight recorder. Medians by rank, with `recorder`.
    dumping: list[float]  # The share of one core that writes dumps, by rank, with `recorder`.

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


def measure(
    bench: Bench,
    workload: Workload,
    method: Method,
    *,
    device: str = "cpu",
    costs: bool = False,
    recorder: bool = False,
    within: str | None = None,
    **options: object,
) -> Run:
    """`options` go to the method. The ranks share a temporary folder, made in `within`."""
    with tempfile.TemporaryDirectory(prefix="rl-bridge-bench-", dir=within) as folder, bench.job() as url:
        job = Job(workload, reference(method), url, options, device, folder, costs, recorder)
        return _rounds(start(bench, job), job, bench.rounds)


def start(bench: Bench, job: Job) -> list[Child]:
    names = [f"trainer {rank}" for rank in range(job.workload.trainers)]
    names += [f"generator {rank}" for rank in range(job.workload.generators)]
    ranks = [bench.supervisor.start(name, Rank, job, index) for index, name in enumerate(names)]
    gather(ranks)
    return ranks


def _rounds(ranks: Sequence[Child], job: Job, rounds: int) -> Run:
    workload = job.workload
    trainers, generators = ranks[: workload.trainers], ranks[workload.trainers :]
    times, blocked, afterwards, copies, memory, laps = [], [], [], [], [], []
    for version in range(1, WARM_UP + rounds + 1):
        if job.costs:
            # Each side copies at once while the other rests, as it does in `publish` and in `apply`.
            copies.append(ask(trainers, Rank.copy, _soon()) + ask(generators, Rank.copy, _soon()))
        ask(ranks, Rank.change, version)
        applying = tell(generators, Rank.sync, version)
        published, applied = ask(trainers, Rank.sync, version, _soon()), applying()
        times.append(max(span.end for span in applied) - min(span.start for span in published))
        blocked.append([span.blocked for span in published + applied])
        afterwards.append(ask(ranks, Rank.rest))
        ask(generators, Rank.verify, version)
        if job.recorder:
            laps.append(ask(ranks, Rank.lap))
        if job.costs:
            baseline, held = map(charges, zip(*ask(ranks, Rank.weigh), strict=True))
            memory.append([now - before for now, before in zip(held, baseline, strict=True)])
    stop(ranks)
    return Run(
        tensors=len(workload.entries),
        nbytes=workload.nbytes,
        warm_up=times[:WARM_UP],
        rounds=times[WARM_UP:],
        blocked=_medians(blocked[WARM_UP:]),
        afterwards=_medians(afterwards[WARM_UP:]),
        local_copy=_medians(copies[WARM_UP:]),
        shard_bytes=[workload.shard_bytes(index) for index in range(len(ranks))],
        extra_bytes=[max(of_rank) for of_rank in zip(*memory[WARM_UP:], strict=True)],
        recording=_medians([[lap.recording for lap in of_round] for of_round in laps[WARM_UP:]]),
        dumping=[
            sum(lap.dumping for lap in of_rank) / sum(lap.seconds for lap in of_rank)
            for of_rank in zip(*laps[WARM_UP:], strict=True)
        ],
    )


def _soon() -> float:
    return time.monotonic() + _NOTICE


def _medians(rounds: list[list[float]]) -> list[float]:
    return [statistics.median(of_rank) for of_rank in zip(*rounds, strict=True)]
