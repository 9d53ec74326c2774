"""Time copies, channels and a sync on the GPU, each against what torch does with as many bytes."""

import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch

from bench import harness
from rl_bridge._tools.bench.harness import Bench
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.bench.sync import peers
from rl_bridge._tools.bench.sync import suite as syncs
from rl_bridge._tools.bench.sync.measure import measure
from rl_bridge._tools.bench.sync.ours import bridge
from rl_bridge._tools.bench.sync.workload import synthetic
from rl_bridge._tools.bench.transport import suite as channels
from rl_bridge._tools.bench.transport.end import Load
from rl_bridge._tools.procs import ChildError, Supervisor
from rl_bridge._tools.ranks import share_gpus
from transport._runtime import Buffer, Checksum, Copies

_BYTES, _ROUNDS = 2 << 30, 9
_COLUMNS = 2048  # bytes: a 70B model's hidden size in bf16, over 8 ranks


def _noise() -> torch.Tensor:
    return torch.randint(256, (2 * _BYTES,), dtype=torch.uint8, device="cuda")


def _seconds(work: Callable[[], object]) -> float:
    rounds = []
    for _ in range(1 + _ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds[1:])


def _row(name: str, ours: Callable[[], object], plain: Callable[[], object], target: float | None) -> Row:
    floor, seconds = _seconds(plain), _seconds(ours)
    detail = f"{_BYTES / seconds / 1e9:,.0f} against {_BYTES / floor / 1e9:,.0f} GB/s"
    return Row(name, floor / seconds, "times", detail, target=target)


def _copy(name: str, into: torch.Tensor, source: torch.Tensor, pieces: int, target: float | None) -> Row:
    copies = Copies(zip(into.chunk(pieces), source.chunk(pieces), strict=True))
    dense, spare = source.contiguous(), torch.empty_like(into, pin_memory=into.is_cpu)
    row = _row(name, copies.run, lambda: spare.copy_(dense, non_blocking=True), target)
    if not torch.equal(into.cuda(), dense.cuda()):
        sys.exit(f"error: {name} delivered wrong bytes")
    into.zero_()
    return row


def _within_the_gpu(_: Bench) -> Iterator[Row]:
    noise = _noise()
    columns = noise.view(-1, 2 * _COLUMNS)[:, :_COLUMNS]
    into = torch.zeros_like(columns, memory_format=torch.contiguous_format)
    yield _copy("copy 256 tensors", into.view(-1), noise[:_BYTES], 256, 0.8)
    lists = list(into.view(-1).chunk(1024)), list(noise[:_BYTES].chunk(1024))
    yield _row(
        "plan and copy 1,024 tensors, as publish does",
        lambda: Copies.between(*lists).run(),
        lambda: into.view(-1).copy_(noise[:_BYTES]),
        None,
    )
    into.zero_()
    yield _copy("copy 256 column slices", into, columns, 256, 0.8)
    yield _copy("copy 16,384 column slices", into, columns, 16_384, None)


def _through_the_host(_: Bench) -> Iterator[Row]:
    noise, buffer = _noise(), Buffer(_BYTES, pinned=True)
    host, columns = buffer.tensor.view(-1, _COLUMNS), noise.view(-1, 2 * _COLUMNS)[:, :_COLUMNS]
    yield _copy("copy 256 column slices to pinned memory", host, columns, 256, None)
    host.copy_(columns)
    yield _copy("copy 256 tensors from pinned memory", torch.zeros_like(host, device="cuda"), host, 256, None)


def _checksum(_: Bench) -> Iterator[Row]:
    data, spare = _noise().chunk(2)
    yield _row("checksum", lambda: Checksum(parallel=True).update(data), lambda: spare.copy_(data), None)


def _channel(name: str, peer: str, sizes: list[int], target: float, bench: Bench) -> Iterator[Row]:
    """The peer makes one copy of a message, and cuda_ipc two: into a slot and out of it."""
    entries = [entry for entry in channels.ENTRIES if entry.name in (name, peer)]
    loads = [Load(1, size) for size in sizes]
    ours, theirs = (channels.measure(bench, entry, loads) for entry in entries)
    if absent := ours.absent or theirs.absent:
        raise ChildError(absent)
    for mine, other in zip(ours.points, theirs.points, strict=True):
        detail = f"{mine.rate / 1e9:,.3g} against {other.rate / 1e9:,.4g} GB/s"
        title = f"{name} channel against {peer}, {channels.label(mine.load)}"
        yield Row(title, mine.rate / other.rate, "times", detail, target=target)


def _sync(bench: Bench) -> Iterator[Row]:
    """1 GiB in 256 tensors, from 2 row-sharded trainers to 2 tensor-parallel generators."""
    load = synthetic(1 << 30, 256, 2, 2)
    ours = measure(bench, load, bridge, device="cuda", backend="cuda_ipc", costs=True)
    yield from itertools.islice(syncs.cost_rows(ours, "cuda_ipc sync", 2), 3)
    theirs = measure(
        Bench(bench.supervisor, 3), load, peers.gather_and_broadcast, device="cuda", bucket_bytes=256 << 20
    )
    shared = share_gpus(4)  # NCCL then runs over sockets, far from its best
    yield Row(
        f"cuda_ipc sync against NCCL all-gather + broadcast{' over sockets' if shared else ''}",
        theirs.seconds / ours.seconds,
        "times",
        f"{ours.seconds * 1e3:.1f} against {theirs.seconds * 1e3:.1f} ms",
        target=None if shared else 3,
    )


ROWS = {
    "device": _within_the_gpu,
    "host": _through_the_host,
    "checksum": _checksum,
    "cuda_ipc": functools.partial(_channel, "cuda_ipc", "device_copy", [256 << 20, _BYTES], 0.4),
    "nccl": functools.partial(_channel, "nccl", "torch_nccl", [256 << 20], 0.9),
    "sync": _sync,
}


def main() -> None:
    parser = harness.parser("bench.gpu", __doc__, ROWS)
    parser.add_argument("--any-speed", action="store_true", help="fail only on an error or on wrong bytes")
    args = parser.parse_args()
    if torch.cuda.is_available():
        with Supervisor([syncs.__name__, channels.__name__]) as supervisor:
            rows = harness.measured(ROWS, args.only, Bench(supervisor, _ROUNDS))
    else:
        rows = [Row(name, None, "times", "there is no GPU that torch can use") for name in args.only or ROWS]
    for row in rows:
        if args.any_speed and row.value is not None:
            row.met = row.target = None
    heading = f"{_BYTES >> 30} GiB unless a row says otherwise; wall-clock medians of {_ROUNDS} rounds"
    harness.conclude(heading, rows, None, as_json=args.json)


if __name__ == "__main__":
    main()
