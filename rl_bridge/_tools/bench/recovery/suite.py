"""Every run of the benchmark, and the targets that they are held to."""

from collections.abc import Iterator, Sequence
from statistics import median

import msgspec
import torch

from resilience._layout import whole

from .... import models
from ...checkpoints.reading import config_of
from ..harness import Bench
from ..report import Report, Row, cost, ms, speed_up
from ..sync.workload import DTYPE, Workload
from .measure import Experiments, Recovery, relaunch

_RELAUNCHES = 2  # The faster one counts.


class Runs(msgspec.Struct):
    """For one backend. Times are in seconds."""

    serving: list[Recovery]
    refetch: list[Recovery]
    first_sync: list[Recovery]
    alone: list[float]
    beside_frozen: list[float]


def run(bench: Bench, workload: Workload, backends: Sequence[str]) -> Report:
    size, runs = workload.generators, {}
    for backend in backends:
        with bench.job() as url:
            job = Experiments(bench, url, workload, backend)
            bench.progress(f"{backend}: serving again")
            serving = job.deaths(size, decodes=True)
            bench.progress(f"{backend}: the refetch")
            refetch, first = job.deaths(size, decodes=False), job.first_syncs(size - 1)
            bench.progress(f"{backend}: a frozen group")
            runs[backend] = Runs(serving, refetch, first, *job.beside_a_frozen_group())
    bench.progress("the relaunch")  # Last, when its libraries and its checkpoint are in the page cache.
    tries = range(min(bench.rounds, _RELAUNCHES))
    fresh = [relaunch(workload, size - 1) for _ in tries]
    forked = [relaunch(workload, size - 1, bench.supervisor) for _ in tries]
    tokens = {r.token for results in (fresh, forked, *(r.serving for r in runs.values())) for r in results}
    if len(tokens) > 1:
        raise ValueError(f"the recovered and the relaunched groups decode different tokens: {tokens}")

    lacked = [_lacked(workload, rank) for rank in range(size - 1)]
    rows = [row for backend in backends for row in _rows(backend, runs[backend], fresh, forked, lacked)]
    heading = (
        f"{workload.name}: {workload.nbytes / 1e6:,.1f} MB of bf16, from TP {size} to {size - 1}\n"
        f"Medians of {bench.rounds} rounds, every byte verified"
    )
    data = {"bytes_lacked": lacked, "relaunch": fresh, "relaunch_preloaded": forked, "runs": runs}
    return Report(heading, rows, workload.facts() | data)


def _lacked(workload: Workload, rank: int) -> int:
    """The bytes that this rank of the smaller group needs, and did not have as the next rank of the whole one."""
    new, count = models.layout(config_of(str(workload.folder)), rank, workload.generators - 1), 0
    for entry in workload.entries:
        needed, full = torch.zeros(entry.shape, dtype=torch.bool), whole(entry.shape)
        needed[new[entry.name].box.slices(full)] = True
        needed[entry.boxes[workload.trainers + rank + 1].slices(full)] = False
        count += int(needed.count_nonzero())
    return count * DTYPE.itemsize


def _rows(
    backend: str, runs: Runs, fresh: list[Recovery], forked: list[Recovery], lacked: list[int]
) -> Iterator[Row]:
    noticed, applied, served = (
        median(getattr(r, moment) for r in runs.serving) for moment in ("noticed", "applied", "served")
    )
    detail = f"regrouped at {ms(noticed)}, weights in place at {ms(applied)}"
    yield Row(f"{backend}: SIGKILL to the next token", served * 1e3, "ms", detail)
    for peer, results, target in ("a relaunch", fresh, 10), ("a relaunch without imports", forked, None):
        yield speed_up(f"{backend}: speed-up over {peer}", served, min(r.served for r in results), target)

    refetch, first = (median(r.applied - r.noticed for r in rs) for rs in (runs.refetch, runs.first_sync))
    yield cost(f"{backend}: refetch, in first syncs at TP {len(lacked)}", refetch, first, 1)
    off = [
        sum(abs(a - b) for a, b in zip(r.bytes_fetched, lacked, strict=True))
        for r in runs.serving + runs.refetch
    ]
    detail = f"{sum(runs.refetch[-1].bytes_fetched):,} fetched, {sum(lacked):,} lacked"
    yield Row(f"{backend}: fetched differs from lacked by", max(off), "bytes", detail, "at most", 0)
    alone = median(runs.alone)
    yield cost(f"{backend}: a sync beside a frozen group", median(runs.beside_frozen), alone, 1.2)
    yield cost(f"{backend}: the slowest of those", max(runs.beside_frozen), alone, None)
