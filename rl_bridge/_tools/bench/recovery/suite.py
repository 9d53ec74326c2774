"""Every run of the benchmark, and the targets that they are held to."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

import msgspec
from transformers import AutoConfig

from ...procs import Supervisor
from ..report import Machine, Row, machine
from ..sync.workload import Workload
from . import measure
from .checkpoint import Checkpoint
from .measure import Recovery

_RELAUNCHES = 2  # The faster one counts.


class Runs(msgspec.Struct):
    """For one backend. Times are in seconds."""

    serving: list[Recovery]
    refetch: list[Recovery]
    first_sync: list[Recovery]
    alone: list[float]
    beside_frozen: list[float]


class Report(msgspec.Struct):
    model: str
    nbytes: int
    generators: int
    machine: Machine
    rows: list[Row]
    bytes_lacked: list[int]
    relaunch: list[Recovery]
    relaunch_preloaded: list[Recovery]
    runs: dict[str, Runs]


def run(
    supervisor: Supervisor,
    workload: Workload,
    backends: Sequence[str],
    *,
    rounds: int,
    progress: Callable[[str], object],
) -> Report:
    settings = AutoConfig.from_pretrained(workload.name, trust_remote_code=False).to_json_string(False)
    checkpoint = Checkpoint(settings, {entry.name: str(entry.file) for entry in workload.entries})
    size, runs = workload.generators, {}
    for backend in backends:
        with measure.job(supervisor, workload, checkpoint, backend) as job:
            progress(f"{backend}: serving again")
            serving = job.deaths(size, rounds, decodes=True)
            progress(f"{backend}: the refetch")
            refetch, first = job.deaths(size, rounds, decodes=False), job.first_syncs(size - 1, rounds)
            progress(f"{backend}: a frozen group")
            runs[backend] = Runs(serving, refetch, first, *job.beside_a_frozen_group(rounds))
    progress("the relaunch")  # Last, when its libraries and its checkpoint are in the page cache.
    tries = range(min(rounds, _RELAUNCHES))
    fresh = [measure.relaunch(checkpoint, size - 1) for _ in tries]
    forked = [measure.relaunch(checkpoint, size - 1, supervisor) for _ in tries]
    tokens = {r.token for results in (fresh, forked, *(r.serving for r in runs.values())) for r in results}
    if len(tokens) > 1:
        raise ValueError(f"the recovered and the relaunched groups decode different tokens: {tokens}")
    lacked = [checkpoint.lacked((rank + 1, size), (rank, size - 1)) for rank in range(size - 1)]
    report = Report(workload.name, workload.nbytes, size, machine(), [], lacked, fresh, forked, runs)
    report.rows = [row for backend in backends for row in rows(report, backend)]
    return report


def rows(report: Report, backend: str) -> Iterator[Row]:
    runs = report.runs[backend]
    noticed, applied, served = (
        median(getattr(r, moment) for r in runs.serving) for moment in ("noticed", "applied", "served")
    )
    detail = f"regrouped at {_ms(noticed)}, weights in place at {_ms(applied)}"
    yield Row(f"{backend}: SIGKILL to the next token", served * 1e3, "ms", detail)
    for peer, results, target in (
        ("a relaunch", report.relaunch, 10),
        ("a relaunch without imports", report.relaunch_preloaded, None),
    ):
        best = min(result.served for result in results)
        detail = f"{_ms(served)} against {_ms(best)}"
        yield Row(f"{backend}: speed-up over {peer}", best / served, "times", detail, target=target)

    def at_most(name: str, ours: float, theirs: float, target: float | None) -> Row:
        detail = f"{_ms(ours)} against {_ms(theirs)}"
        return Row(f"{backend}: {name}", ours / theirs, "times", detail, "at most", target)

    refetch, first = (median(r.applied - r.noticed for r in rs) for rs in (runs.refetch, runs.first_sync))
    yield at_most(f"refetch, in first syncs at TP {report.generators - 1}", refetch, first, 1)
    off = [
        sum(abs(a - b) for a, b in zip(r.bytes_fetched, report.bytes_lacked, strict=True))
        for r in runs.serving + runs.refetch
    ]
    detail = f"{sum(runs.refetch[-1].bytes_fetched):,} fetched, {sum(report.bytes_lacked):,} lacked"
    yield Row(f"{backend}: fetched differs from lacked by", max(off), "bytes", detail, "at most", 0)
    alone = median(runs.alone)
    yield at_most("a sync beside a frozen group", median(runs.beside_frozen), alone, 1.2)
    yield at_most("the slowest of those", max(runs.beside_frozen), alone, None)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"
