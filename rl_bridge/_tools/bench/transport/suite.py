"""What is measured, and the targets that the figures are held to."""

from collections.abc import Callable, Iterator, Sequence

from rich.table import Column, Table

from ..harness import Bench
from ..report import Report, Row
from . import ours, rollouts, torch_peers, ucx_peers
from .end import Load
from .measure import Entry, Point, Series, measure
from .rollouts import FanIn

KIB, MIB = 1 << 10, 1 << 20
SWEEP = [Load(1, 4 * KIB << 2 * step) for step in range(10)]  # 4 KiB to 1 GiB
SMALL, LARGE, MANY = SWEEP[0], Load(1, 256 * MIB), Load(10_000, 4 * KIB)
# A cuda_ipc message is copied into the exported ring, and out of it.
_CUDA_IPC_COPIES = 2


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
# Ours, the peer, the loads, and the least ratio of their rates. Of several loads, the worst is reported.
_TARGETS = [
    ("shm", "gloo", [SMALL], 5.0),
    ("tcp", "gloo", [SMALL], 5.0),
    ("tcp", "gloo", SWEEP, 1.0),
    ("shm", "nixl", [load for load in SWEEP if load.size >= 4 * MIB], 1.0),
    ("shm", "memcpy", [LARGE], 0.75),
    ("shm", "nixl", [MANY], 1.0),
    ("tcp", "gloo", [MANY], 3.0),
    ("ucx", "ucxx", [LARGE], 0.85),
    ("nccl", "torch_nccl", [LARGE], 0.9),
    ("cuda_ipc", "device_copy", [LARGE], 0.8 / _CUDA_IPC_COPIES),
]
_LATENCY_TARGETS = [("shm", "gloo", SMALL, 2.0), ("tcp", "gloo", SMALL, 2.0)]
_ROLLOUT_TARGET = 5.0
_IDLE_PERCENT = 2.0


def run(bench: Bench, only: Sequence[str], max_mib: float, *, sweep: bool) -> Report:
    names = [*(entry.name for entry in ENTRIES), *rollouts.METHODS]
    if unknown := [name for name in only if name not in names]:
        raise ValueError(f"there is no backend or peer {unknown[0]!r}; choose from {', '.join(names)}")
    loads = [load for load in [*(SWEEP if sweep else [SMALL, LARGE]), MANY] if load.nbytes <= max_mib * MIB]
    if not loads:
        raise ValueError(f"--max-mib {max_mib:g} leaves no message to measure")
    series = [measure(bench, entry, loads) for entry in ENTRIES if entry.name in (only or names)]
    fan_ins = [method(bench) for name, method in rollouts.METHODS.items() if name in (only or names)]
    tried: list[Series | FanIn] = [*series, *fan_ins]
    return Report(
        f"Medians of {bench.rounds} rounds, bytes verified",
        [*rows(series), *rollout_rows(fan_ins)],
        {"rounds": bench.rounds, "series": series, "rollouts": fan_ins},
        [*_tables(series), *(f"skipped {one.name}: {one.absent}" for one in tried if one.absent)],
    )


def rollout_rows(fan_ins: Sequence[FanIn]) -> Iterator[Row]:
    title = f"rollouts of 3 x 8 KiB, {rollouts.SENDERS} senders"
    match fan_ins:
        case [mine, theirs] if theirs.rates:
            detail = f"{mine.rate:,.0f} against {theirs.rate:,.0f} items a second"
            name = f"inbox against ray_queue, {title}"
            yield Row(name, mine.rate / theirs.rate, "times", detail, target=_ROLLOUT_TARGET)
        case _:
            yield from (Row(f"{one.name}, {title}", one.rate, "items/s", "") for one in fan_ins if one.rates)


def rows(series: Sequence[Series]) -> Iterator[Row]:
    """A target is judged only on the loads that both of its methods ran."""
    by_name = {one.name: one for one in series}

    def points(name: str, peer: str, loads: Sequence[Load]) -> list[tuple[Point, Point]]:
        mine, theirs = ({p.load: p for p in by_name.get(one, Series(one)).points} for one in (name, peer))
        return [(mine[load], theirs[load]) for load in loads if load in mine and load in theirs]

    for name, peer, load, target in _LATENCY_TARGETS:
        for mine, theirs in points(name, peer, [load]):
            detail = f"{mine.latency * 1e6:.0f} against {theirs.latency * 1e6:.0f} µs"
            title = f"{name} against {peer}, latency of {label(load)}"
            yield Row(title, mine.latency / theirs.latency, "times", detail, "at most", target)
    for name, peer, loads, target in _TARGETS:
        if not {name, peer} <= by_name.keys():
            continue
        if ran := points(name, peer, loads):
            mine, theirs = min(ran, key=lambda pair: pair[0].rate / pair[1].rate)
            sizes = label(ran[0][0].load)
            if len(ran) > 1:
                sizes = f"the worst of {len(ran)} sizes from {sizes}"
            detail = f"{mine.rate / 1e9:.3g} against {theirs.rate / 1e9:.3g} GB/s at {label(mine.load)}"
            title = f"{name} against {peer}, {sizes}"
            yield Row(title, mine.rate / theirs.rate, "times", detail, target=target)
        elif absent := [one for one in (name, peer) if by_name[one].absent]:
            title = f"{name} against {peer}, {'from ' * (len(loads) > 1)}{label(loads[0])}"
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


def _tables(series: Sequence[Series]) -> Iterator[Table]:
    ran = [one for one in series if one.points]
    figures: dict[str, Callable[[Point], str]] = {
        "GB/s": lambda point: f"{point.rate / 1e9:.3g}",
        "Latency, ms": lambda point: f"{point.latency * 1e3:.3f}",
    }
    for unit, figure in figures.items() if ran else ():
        table = Table(unit, *(Column(one.name, justify="right") for one in ran), box=None, pad_edge=False)
        for points in zip(*(one.points for one in ran), strict=True):
            table.add_row(label(points[0].load), *map(figure, points))
        yield table
