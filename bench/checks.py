"""What the samples of replicas and of a generator's weights add to a sync."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

from bench import harness
from resilience._layout import whole
from rl_bridge._member import Sample
from rl_bridge._publisher.replicas import ReplicatedParts
from rl_bridge._tools.bench.harness import WARM_UP, Bench
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.bench.sync.measure import measure
from rl_bridge._tools.bench.sync.ours import bridge
from rl_bridge._tools.bench.sync.rank import Rank, Sync
from rl_bridge._tools.bench.sync.workload import Workload, of_model

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _sampled(version: int) -> bool:
    """In pairs, since a trainer uses two snapshots in turn."""
    return version <= WARM_UP or version // 2 % 2 == 0


@contextlib.contextmanager
def alternating(rank: Rank) -> Iterator[Sync]:
    """rl-bridge, but in half of the rounds each rank repeats its last sample and takes none."""
    take, last = ReplicatedParts.sample, None

    async def remember(*args: Any) -> Any:
        nonlocal last
        last = await take(*args)
        return last

    async def repeat(*_: Any) -> Any:
        return last

    def sync(version: int) -> float | None:
        ReplicatedParts.sample = remember if _sampled(version) else repeat  # type: ignore[method-assign]
        Sample.read = read if _sampled(version) else lambda _: None  # type: ignore[method-assign,assignment]
        return real(version)

    read = Sample.read
    with bridge(rank) as real:
        yield sync


def _cost(bench: Bench, name: str, workload: Workload) -> Iterator[Row]:
    run = bench.runs[name] = measure(bench, workload, alternating, backend="shm")
    with_samples, without = (
        statistics.median(s for version, s in enumerate(run.rounds, WARM_UP + 1) if _sampled(version) is on)
        for on in (True, False)
    )
    detail = f"{1000 * with_samples:.1f} ms, and {1000 * without:.1f} ms without; first sync {run.warm_up[0]:.2f} s"
    yield Row(name, with_samples / without, "times", detail, "at most", 1.05)


def sharded(bench: Bench) -> Iterator[Row]:
    return _cost(bench, "FSDP 2 to TP 2", of_model(_MODEL, 2, 2))


def replicated(bench: Bench) -> Iterator[Row]:
    workload = of_model(_MODEL, 4, 2)
    for entry in workload.entries:
        entry.boxes[:4] = [whole(entry.shape)] * 4
    return _cost(bench, "4 replicas to TP 2", workload)


ROWS = {row.__name__: row for row in (sharded, replicated)}


def main() -> None:
    parser = harness.parser("bench checks", __doc__, ROWS)
    parser.add_argument("--rounds", type=int, default=60, help="timed syncs for each row, half with samples")
    args = parser.parse_args()
    harness.run(args, f"{_MODEL} over shared memory", ROWS, rounds=args.rounds, preload=[__name__])


if __name__ == "__main__":
    from bench import checks  # child processes import their functions by name

    checks.main()
