"""Runs one way of syncing in fresh processes, round by round."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ...procs import Child, Supervisor
from ..memory import Footprint, charges
from .rank import Job, Method, Order, Span, serve
from .recording import Lap
from .workload import Workload

# Enough for plans to be made and for every reused buffer to have been touched.
WARM_UP = 3
_NOTICE = 0.003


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
    supervisor: Supervisor,
    workload: Workload,
    method: Method,
    *,
    rounds: int,
    device: str = "cpu",
    costs: bool = False,
    recorder: bool = False,
    within: str | None = None,
    **options: str,
) -> Run:
    """`options` go to the method. The ranks share a temporary folder, made in `within`."""
    names = [f"trainer {rank}" for rank in range(workload.trainers)]
    names += [f"generator {rank}" for rank in range(workload.generators)]
    with tempfile.TemporaryDirectory(prefix="rl-bridge-bench-", dir=within) as folder:
        job = Job(
            workload, f"{method.__module__}:{method.__name__}", device, folder, options, costs, recorder
        )
        try:
            ranks = [supervisor.start(name, serve, job, index) for index, name in enumerate(names)]
            return _rounds(ranks, job, rounds)
        finally:
            supervisor.kill_all()


def _rounds(ranks: Sequence[Child], job: Job, rounds: int) -> Run:
    workload = job.workload
    trainers, generators = ranks[: workload.trainers], ranks[workload.trainers :]
    baseline = charges([rank.recv(Footprint) for rank in ranks])
    for rank in ranks:
        rank.recv()

    times, blocked, afterwards, copies, memory = [], [], [], [], []
    laps: list[list[Lap]] = []
    for version in range(1, WARM_UP + rounds + 1):
        if job.costs:
            # Each side copies at once while the other rests, as it does in `publish` and in `apply`.
            sides = [_together(side, "copy") for side in (trainers, generators)]
            copies.append([span.blocked for side in sides for span in side])
        _together(ranks, "change", version)
        for generator in generators:
            generator.send(Order("sync", version))
        spans = _together(trainers, "sync", version) + [rank.recv(Span) for rank in generators]
        times.append(
            max(span.end for span in spans[len(trainers) :])
            - min(span.start for span in spans[: len(trainers)])
        )
        blocked.append([span.blocked for span in spans])
        afterwards.append(_together(ranks, "rest", kind=float))
        _together(generators, "verify", version)
        if job.recorder:
            laps.append(_together(ranks, "tally", kind=Lap))
        if job.costs:
            held = charges(_together(ranks, "weigh", kind=Footprint))
            memory.append([now - before for now, before in zip(held, baseline, strict=True)])

    for rank in ranks:
        rank.send(Order("stop"))
    for rank in ranks:
        rank.join()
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


def _together(ranks: Sequence[Child], action: Any, version: int = 0, kind: Any = Span) -> list[Any]:
    order = Order(action, version, at=time.monotonic() + _NOTICE)
    for rank in ranks:
        rank.send(order)
    return [rank.recv(kind) for rank in ranks]


def _medians(rounds: list[list[float]]) -> list[float]:
    return [statistics.median(of_rank) for of_rank in zip(*rounds, strict=True)]
