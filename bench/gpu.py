"""Time the GPU's part of a sync, call to return, against torch's copy of as many contiguous bytes."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch

from bench import harness
from rl_bridge._tools.bench.report import Row
from transport._runtime import Buffer, Checksum, Copies

_BYTES, _ROUNDS = 2 << 30, 9
_COLUMNS = 2048  # bytes: a 70B model's hidden size in bf16, over 8 ranks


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


def _within_the_gpu(noise: torch.Tensor) -> Iterator[Row]:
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


def _through_the_host(noise: torch.Tensor) -> Iterator[Row]:
    buffer = Buffer(_BYTES, pinned=True)
    host, columns = buffer.tensor.view(-1, _COLUMNS), noise.view(-1, 2 * _COLUMNS)[:, :_COLUMNS]
    yield _copy("copy 256 column slices to pinned memory", host, columns, 256, None)
    host.copy_(columns)
    yield _copy("copy 256 tensors from pinned memory", torch.zeros_like(host, device="cuda"), host, 256, None)


def _checksum(noise: torch.Tensor) -> Iterator[Row]:
    data, spare = noise[:_BYTES], torch.empty_like(noise[:_BYTES])
    yield _row("checksum", lambda: Checksum(parallel=True).update(data), lambda: spare.copy_(data), None)


ROWS = {"device": _within_the_gpu, "host": _through_the_host, "checksum": _checksum}


def main() -> None:
    args = harness.parser("bench.gpu", __doc__, ROWS).parse_args()
    if torch.cuda.is_available():
        noise = torch.randint(256, (2 * _BYTES,), dtype=torch.uint8, device="cuda")
        rows = harness.measured(ROWS, args.only, noise)
    else:
        rows = [Row(name, None, "times", "there is no GPU that torch can use") for name in args.only or ROWS]
    harness.conclude(f"{_BYTES >> 30} GiB; medians of {_ROUNDS} rounds", rows, None, as_json=args.json)


if __name__ == "__main__":
    main()
