"""Every run of the benchmark, and the targets that they are held to."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...ranks import share_gpus
from ..harness import Bench
from ..report import Report, Row, cost, ms, speed_up
from . import peers
from .measure import Run, measure
from .ours import bridge
from .rank import Method
from .workload import Workload, synthetic

_MIB = 1 << 20
_TMPFS = "/dev/shm"
_SAME_HOST = ("auto", "shm", "cuda_ipc")
# Gloo was fastest at 8 MiB of the sizes from 2 to 512. NCCL wants few, large calls.
_BUCKET_BYTES = {"cpu": 8 * _MIB, "cuda": 256 * _MIB}


def run(bench: Bench, workload: Workload, backends: Sequence[str], device: str) -> Report:
    sides, runs, first = (workload.trainers, workload.generators), bench.runs, backends[0]

    def timed(name: str, load: Workload, method: Method, **options: Any) -> None:
        bench.progress(name)
        runs[name] = measure(bench, load, method, device=device, **options)

    for backend in backends:
        timed(backend, workload, bridge, backend=backend, costs=True)
    timed("recorder", workload, bridge, backend=first, recorder=True)
    timed("per tensor", workload, peers.gather_and_broadcast, bucket_bytes=0)
    timed("in buckets", workload, peers.gather_and_broadcast, bucket_bytes=_BUCKET_BYTES[device])
    if Path(_TMPFS).is_dir() and shutil.disk_usage(_TMPFS).free > 1.1 * workload.nbytes:
        timed("safetensors", workload, peers.files, within=_TMPFS)

    # The bytes exceed a processor's cache, and the tensors are so small that only their number counts.
    nbytes, tensors = min(max(workload.nbytes // 4, 1024), 64 * _MIB), min(4 * len(workload.entries), 1000)
    for factor in (1, 10):
        count = factor * tensors
        timed(f"{factor}x bytes", synthetic(factor * nbytes, 16, *sides), bridge, backend=first)
        timed(f"{factor}x tensors", synthetic(count * 2048, count, *sides), bridge, backend=first)

    shared_gpus = device == "cuda" and share_gpus(sum(sides))
    rows: list[Row] = []
    for backend in backends:
        rows += speed_rows(runs, backend, device, shared_gpus)
        rows += cost_rows(runs[backend], backend, workload.trainers)
    rows += scaling_rows(runs, first)
    rows += recorder_rows(runs["recorder"], runs[first], first)
    heading = (
        f"{workload.name}: {workload.nbytes / 1e6:,.1f} MB of bf16 in {len(workload.entries)} tensors, "
        f"from {workload.trainers} trainers to {workload.generators} generators, on {device}\n"
        f"Medians of {bench.rounds} rounds, every byte verified"
    )
    return Report(heading, rows, workload.facts() | {"device": device, "runs": runs})


def speed_rows(runs: dict[str, Run], backend: str, device: str, shared_gpus: bool) -> Iterator[Row]:
    """The collective is timed in its usual form, tensor by tensor, and in buckets."""

    def faster(peer: str, than: Run, target: float | None) -> Row:
        return speed_up(f"{backend}: speed-up over {peer}", runs[backend].seconds, than.seconds, target)

    same_host = backend in _SAME_HOST
    target: float | None
    if device == "cpu":
        library, target = "Gloo", 8 if same_host else 2.5 if backend == "tcp" else None
    elif shared_gpus:  # NCCL is then far from its best.
        library, target = "NCCL over sockets (ranks share GPUs)", None
    else:
        library, target = "NCCL", 3 if same_host else None
    yield faster(f"{library} all-gather + broadcast", runs["per tensor"], target)
    target = 3 if device == "cpu" and backend == "tcp" else None
    yield faster(f"{library} in {_BUCKET_BYTES[device] // _MIB} MiB buckets", runs["in buckets"], target)
    if same_host and "safetensors" in runs:
        yield faster("safetensors on tmpfs", runs["safetensors"], 3)
    elif same_host:
        detail = f"{_TMPFS} has no room for the model"
        yield Row(f"{backend}: speed-up over safetensors on tmpfs", None, "times", detail, target=3)


def cost_rows(run: Run, backend: str, trainers: int) -> Iterator[Row]:
    """Each row shows the rank that does worst."""
    ranks = range(len(run.blocked))
    for name, side in ("trainer stall", ranks[:trainers]), ("generator pause", ranks[trainers:]):
        blocked, copy = max(((run.blocked[r], run.local_copy[r]) for r in side), key=lambda t: t[0] / t[1])
        yield cost(f"{backend}: {name}, in local copies", blocked, copy, 1.5)
    detail = "processor time of the busiest rank"
    yield Row(f"{backend}: background work after a sync", max(run.afterwards) * 1e3, "ms", detail)
    for name, side, shards in ("publisher", ranks[:trainers], 2), ("subscriber", ranks[trainers:], 1):
        rank = max(side, key=lambda r: run.extra_bytes[r] - shards * run.shard_bytes[r])
        extra, shard = run.extra_bytes[rank] / _MIB, run.shard_bytes[rank] / _MIB
        detail = f"{shards} x {shard:.0f} + 128 MiB allowed"
        yield Row(f"{backend}: extra memory, {name}", extra, "MiB", detail, "at most", shards * shard + 128)


def scaling_rows(runs: dict[str, Run], backend: str) -> Iterator[Row]:
    for what in ("bytes", "tensors"):
        small, large = runs[f"1x {what}"], runs[f"10x {what}"]
        size = f"{large.nbytes / 1e6:.3g} MB" if what == "bytes" else f"{large.tensors:,}"
        detail = f"{ms(large.seconds)} for {size}, against {ms(small.seconds)}"
        name = f"{backend}: time for 10 times the {what}"
        yield Row(name, large.seconds / small.seconds, "times", detail, "at most", 12)


def recorder_rows(timed: Run, plain: Run, backend: str) -> Iterator[Row]:
    """An upper bound: as if no two ranks ever recorded at once, and the sync waited for each."""
    seconds = sum(timed.recording)
    detail = f"{seconds * 1e3:.2f} ms over all ranks, against {ms(plain.seconds)}"
    share = seconds / plain.seconds
    yield Row(f"{backend}: flight recorder, in syncs", share, "times", detail, "at most", 0.02)
    detail = "the busiest rank, with RL_BRIDGE_TRACE_DIR set"
    yield Row(f"{backend}: writing its dumps, in cores", max(timed.dumping), "times", detail)
