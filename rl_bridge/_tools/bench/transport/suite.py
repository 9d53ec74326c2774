"""What is measured, and the targets that the figures are held to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import torch
from rich.table import Table

from ...procs import Supervisor
from ..report import Machine, Row, machine
from . import ours, torch_peers, ucx_peers
from .end import Load, Method
from .measure import Series, measure

KIB, MIB = 1 << 10, 1 << 20
SWEEP = [Load(1, 4 * KIB << 2 * step) for step in range(10)]  # 4 KiB to 1 GiB
LARGE, MANY = Load(1, 256 * MIB), Load(10_000, 4 * KIB)
# A cuda_ipc message is copied into the exported ring, and out of it.
_CUDA_IPC_COPIES = 2


@dataclass(frozen=True)
class Entry:
    name: str
    method: Method
    options: dict[str, str] = field(default_factory=dict)
    device: str = "cpu"

    @property
    def is_ours(self) -> bool:
        return self.method is ours.channel


def _backend(name: str, device: str = "cpu", **options: str) -> Entry:
    return Entry(name, ours.channel, {"backend": name, **options}, device)


ENTRIES = [
    _backend("shm"),
    _backend("tcp"),
    _backend("ucx"),
    Entry("gloo", torch_peers.send_recv),
    Entry("ucxx", ucx_peers.ucxx),
    Entry("nixl", ucx_peers.nixl),
    Entry("torch_transport", ucx_peers.torch_transport),
    Entry("memcpy", torch_peers.local_copy),
    _backend("nccl", "cuda", two_gpus=""),
    _backend("cuda_ipc", "cuda"),
    Entry("torch_nccl", torch_peers.send_recv, {"two_gpus": ""}, "cuda"),
    Entry("device_copy", torch_peers.local_copy, device="cuda"),
]
# Ours, the peer, the load, and the least ratio of their rates.
_TARGETS = [
    ("shm", "gloo", LARGE, 2.5),
    ("shm", "nixl", LARGE, 1.0),
    ("tcp", "gloo", LARGE, 1.1),
    ("ucx", "ucxx", LARGE, 0.85),
    ("shm", "gloo", MANY, 3.0),
    ("tcp", "gloo", MANY, 3.0),
    ("nccl", "torch_nccl", LARGE, 0.9),
    ("cuda_ipc", "device_copy", LARGE, 0.8 / _CUDA_IPC_COPIES),
]
_IDLE_PERCENT = 2.0


class Report(msgspec.Struct):
    machine: Machine
    rounds: int
    rows: list[Row]
    series: list[Series]


def run(
    supervisor: Supervisor,
    entries: Sequence[Entry],
    loads: Sequence[Load],
    *,
    rounds: int,
    progress: Callable[[str], None],
) -> Report:
    series = []
    for entry in entries:
        if entry.device == "cuda" and not torch.cuda.is_available():
            series.append(Series(entry.name, absent="there is no GPU that torch can use"))
            continue
        progress(entry.name)
        series.append(
            measure(
                supervisor,
                entry.name,
                entry.method,
                entry.options,
                loads,
                rounds=rounds,
                device=entry.device,
                idle=entry.is_ours,
            )
        )
    return Report(machine(), rounds, list(rows(series)), series)


def rows(series: Sequence[Series]) -> Iterator[Row]:
    """A target is judged only where both of its methods ran that load."""
    by_name = {one.name: one for one in series}
    for name, peer, load, target in _TARGETS:
        if name not in by_name or peer not in by_name:
            continue
        title, pair = f"{name} against {peer}, {label(load)}", (by_name[name], by_name[peer])
        mine, theirs = (one.at(load) for one in pair)
        if mine and theirs:
            detail = f"{mine.rate / 1e9:.3g} against {theirs.rate / 1e9:.3g} GB/s"
            yield Row(title, mine.rate / theirs.rate, "times", detail, target=target)
        elif absent := [one.name for one in pair if one.absent]:
            yield Row(title, None, "times", f"{absent[0]} was skipped; the target is {target:g}x")
    for one in series:
        if one.idle_share is not None:
            percent = 100 * one.idle_share
            detail = f"{percent:.2f}% of a core, on the busier end"
            yield Row(f"an idle {one.name} link", percent, "%", detail, "at most", _IDLE_PERCENT)


def label(load: Load) -> str:
    unit, name = next(
        u for u in [(1 << 30, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")] if load.size >= u[0]
    )
    size = f"{load.size / unit:g} {name}"
    return size if load.count == 1 else f"{load.count:,} x {size}"


def tables(report: Report) -> Iterator[Table]:
    ran = [one for one in report.series if one.points]
    if not ran:
        return
    names = [one.name for one in ran]
    rates, latencies = (Table(unit, *names, box=None, pad_edge=False) for unit in ("GB/s", "Latency, ms"))
    for points in zip(*(one.points for one in ran), strict=True):
        rates.add_row(label(points[0].load), *(f"{point.rate / 1e9:.3g}" for point in points))
        latencies.add_row(label(points[0].load), *(f"{point.latency * 1e3:.3f}" for point in points))
    for table in (rates, latencies):
        for column in table.columns[1:]:
            column.justify = "right"
        yield table
