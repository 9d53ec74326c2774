"""What Python costs a sync: many tensors, many pieces, and a caller that holds the GIL."""

import contextlib
import statistics
import sys
import threading
import time
from collections.abc import Iterator

import torch

from bench import harness
from resilience import split
from rl_bridge import Shard, blocking
from rl_bridge._tools.bench.harness import WARM_UP, Bench, rest
from rl_bridge._tools.bench.report import Row, cost
from rl_bridge._tools.bench.sync.measure import measure
from rl_bridge._tools.bench.sync.ours import TIMEOUT, bridge
from rl_bridge._tools.bench.sync.workload import DTYPE, synthetic
from rl_bridge._tools.procs import Parent

_MIB = 1 << 20
_ROUNDS = 7
_FSDP, _TP = 16, 8


def tensors(bench: Bench) -> Iterator[Row]:
    for backend, target in ("shm", 8), ("tcp", 4):
        seconds = {}
        for count in 16, 16384:
            run = measure(bench, synthetic(64 * _MIB, count, 2, 2), bridge, backend=backend)
            bench.runs[f"{backend}, {count} tensors"], seconds[count] = run, run.seconds
        yield cost(
            f"{backend}: 64 MiB as 16,384 tensors, in the time of 16", seconds[16384], seconds[16], target
        )


def busy(bench: Bench) -> Iterator[Row]:
    for name, delta in ("dense", False), ("deltas", True):
        with bench.job() as url:
            trainer = bench.supervisor.start("trainer", _publish_flat, url, delta)
            generator = bench.supervisor.start("generator", _fetch_flat, url)
            seconds: dict[bool, list[float]] = {False: [], True: []}
            for version in range(2 * (WARM_UP + _ROUNDS)):
                generator.send(version)
                generator.recv()
                trainer.send(version)
                published = trainer.recv(float)
                seconds[version % 2 == 1].append(generator.recv(float) - published)
                generator.recv()
        bench.runs[f"{name}, idle"], bench.runs[f"{name}, busy"] = seconds.values()
        idle, spinning = (statistics.median(times[WARM_UP:]) for times in seconds.values())
        yield cost(f"tcp, {name}: a 256 MiB fetch beside pure Python, in an idle one", spinning, idle, 4)


def calls(bench: Bench) -> Iterator[Row]:
    """The second model has ten times the layers and a third of the width, so about as many bytes."""
    counts = []
    for layers, width in (80, 3), (800, 1):
        with bench.job() as url:
            trainers = bench.supervisor.start("trainers", _publish_llama, url, layers, width)
            generator = bench.supervisor.start("generator", _fetch_llama, url, layers, width)
            rounds = []
            for _ in range(WARM_UP + 1):
                for side in trainers, generator:
                    side.send(None)
                    count = side.recv(int)
                trainers.send(None)
                rounds.append(count + trainers.recv(int))
                generator.send(None)
                generator.recv()
        bench.runs[f"calls, {layers} layers"] = rounds
        counts.append(min(rounds[-2:]))
    name = "tcp: Python calls in a fetch at FSDP 16 to TP 8, with ten times the pieces"
    yield Row(name, counts[1] / counts[0], "times", f"{counts[1]:,} against {counts[0]:,}", "at most", 1.2)


def _flat() -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    bits = torch.arange(64 * _MIB, dtype=torch.int32).view(torch.int16)
    return bits, {f"layers.{index}": part.view(DTYPE) for index, part in enumerate(bits.chunk(16))}


def _step(bits: torch.Tensor, version: int) -> None:
    """Changes 0.2% of the elements, as an AdamW step does."""
    at = torch.randint(len(bits), (len(bits) // 500,), generator=torch.Generator().manual_seed(version))
    bits[at] = bits[at] + 1


def _publish_flat(parent: Parent, url: str, delta: bool) -> None:
    bits, weights = _flat()
    with blocking.Publisher(url, backend="tcp", delta=delta) as publisher:
        while True:
            _step(bits, version := parent.recv(int))
            publisher.publish(weights, version=version)
            parent.send(time.monotonic())


def _fetch_flat(parent: Parent, url: str) -> None:
    def spin() -> None:
        while spinning:
            pass

    (bits, weights), (expected, _) = _flat(), _flat()
    with blocking.Subscriber(url, weights) as subscriber:
        while True:
            _step(expected, version := parent.recv(int))
            rest()
            spinning = version % 2 == 1
            threading.Thread(target=spin).start()
            parent.send(None)
            staged = subscriber.fetch(version, timeout=TIMEOUT)
            fetched, spinning = time.monotonic(), False
            parent.send(fetched)
            staged.apply()
            if not torch.equal(bits, expected):
                raise ValueError(f"version {version} differs from the trainer's")
            parent.send(None)


def _llama(layers: int, width: int) -> tuple[torch.Tensor, list[tuple[str, torch.Tensor, int | None]]]:
    """Llama 3 70B at `width` 64ths of its widths: all bits, and each tensor with the dimension that TP splits."""
    hidden, kv, inner, vocabulary = (size * width for size in (128, 16, 448, 2000))
    layer = {
        "q": ((hidden, hidden), 0),
        "k": ((kv, hidden), 0),
        "v": ((kv, hidden), 0),
        "o": ((hidden, hidden), 1),
        "gate": ((inner, hidden), 0),
        "up": ((inner, hidden), 0),
        "down": ((hidden, inner), 1),
        "input_norm": ((hidden,), None),
        "post_norm": ((hidden,), None),
    }
    kinds = {f"layers.{index}.{name}": kind for index in range(layers) for name, kind in layer.items()}
    kinds |= dict.fromkeys(["embed", "head"], ((vocabulary, hidden), 0)) | {"norm": ((hidden,), None)}
    sizes = [torch.Size(shape).numel() for shape, _ in kinds.values()]
    bits = torch.arange(sum(sizes) // 2, dtype=torch.int32).view(torch.int16)
    parts = zip(kinds.items(), bits.split(sizes), strict=True)
    return bits, [(name, part.view(shape), dim) for (name, (shape, dim)), part in parts]


def _shard(tensor: torch.Tensor, dim: int | None, rank: int, ranks: int) -> Shard:
    offset = [0] * tensor.ndim
    if dim is None:
        return Shard(tensor, tensor.shape, offset)
    span = split(tensor.shape[dim], ranks)[rank]
    offset[dim] = span.start
    return Shard(tensor.narrow(dim, span.start, len(span)), tensor.shape, offset)


class _Calls:
    """Counts the calls of Python and C functions that Python makes on threads that start from now on."""

    def __init__(self) -> None:
        self.count = 0
        threading.setprofile(self._note)

    def _note(self, frame: object, event: str, argument: object) -> None:
        self.count += event.endswith("call")


def _publish_llama(parent: Parent, url: str, layers: int, width: int) -> None:
    (bits, model), made = _llama(layers, width), _Calls()
    shards = [{name: _shard(tensor, 0, rank, _FSDP) for name, tensor, _ in model} for rank in range(_FSDP)]
    options = {"world_size": _FSDP, "backend": "tcp", "delta": False, "lease": 4 * TIMEOUT}
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(blocking.Publisher(url, rank=r, **options)) for r in range(_FSDP)]
        for version in range(sys.maxsize):
            parent.recv()
            bits += 1
            for publisher, own in zip(ranks, shards, strict=True):
                publisher.publish(own, version=version)
            rest()
            made.count = 0
            parent.send(0)
            parent.recv()
            parent.send(made.count)


def _fetch_llama(parent: Parent, url: str, layers: int, width: int) -> None:
    (bits, model), made = _llama(layers, width), _Calls()
    expected = {name: _shard(tensor, dim, 0, _TP) for name, tensor, dim in model}
    weights = {name: Shard(s.tensor.clone(), s.global_shape, s.offset) for name, s in expected.items()}
    with blocking.Subscriber(url, weights, lease=4 * TIMEOUT) as subscriber:
        for version in range(sys.maxsize):
            parent.recv()
            made.count = 0
            staged = subscriber.fetch(version, timeout=TIMEOUT)
            parent.send(made.count)
            parent.recv()
            staged.apply()
            bits += 1
            if not all(torch.equal(weights[name].tensor, shard.tensor) for name, shard in expected.items()):
                raise ValueError(f"version {version} differs from the trainer's")
            rest()
            parent.send(None)


ROWS = {row.__name__: row for row in (tensors, busy, calls)}


def main() -> None:
    args = harness.parser("bench routes", __doc__, ROWS).parse_args()
    harness.run(args, "On one host, with every byte verified", ROWS, rounds=_ROUNDS, preload=[__name__])


if __name__ == "__main__":
    from bench import routes  # child processes import their functions by name

    routes.main()
