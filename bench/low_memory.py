"""Weigh the low-memory modes on a 2 GiB model, verify every byte, and exit with status 1 if a target is missed."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from bench import harness
from bench.network import cluster, truth
from bench.network.member import Method
from resilience._layout.boxes import whole
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.bench.sync.workload import Entry, Workload
from rl_bridge._tools.procs import Supervisor

_MIB = 1 << 20
_LIMIT = 256  # MiB
_SYNCS = 2
# The first is twice the limit, and so is the second, which the generator stores transposed.
_SHAPES = {"embedding": (65536, 4096), "head": (65536, 4096)} | {f"layer{i}": (2048, 4096) for i in range(64)}
_WORKLOAD = Workload("synthetic", 1, 1, [Entry(n, shape, [whole(shape)] * 2) for n, shape in _SHAPES.items()])
_LOW = Method(publisher={"snapshot": False}, subscriber={"staging": False}, transposed=["head"])


@dataclass
class _Runs:
    supervisor: Supervisor
    truth: truth.Truth
    made: dict[str, list[cluster.Round]] = field(default_factory=dict)


def _rows(name: str, method: Method, place: int, target: int | None, runs: _Runs) -> Iterator[Row]:
    rounds = runs.made[name] = []
    with cluster.Cluster(runs.supervisor, _WORKLOAD, runs.truth.path, method, [place]) as job:
        for step in range(_SYNCS):
            truth.everything(runs.truth.bits, step)
            rounds.append(job.sync())
        peaks = job.extra_memory()
    detail = f"the last sync took {rounds[-1].seconds:.1f} s"
    for side, peak in zip(("publisher", "subscriber"), peaks, strict=True):
        yield Row(f"{name}: peak extra memory, {side}", peak / _MIB, "MiB", detail, "at most", target)


ROWS = {
    "link": functools.partial(_rows, "low memory, over a link", _LOW, 1, _LIMIT),
    "host": functools.partial(_rows, "low memory, one host", _LOW, 0, _LIMIT),
    "defaults": functools.partial(_rows, "default modes, over a link", Method(transposed=["head"]), 1, None),
}


def main() -> None:
    args = harness.parser("bench.low_memory", __doc__, ROWS).parse_args()
    with cluster.supervisor() as supervisor, truth.Truth(_WORKLOAD) as full:
        runs = _Runs(supervisor, full)
        rows = harness.measured(ROWS, args.only, runs)
    heading = (
        f"{_WORKLOAD.nbytes / _MIB:,.0f} MiB of bf16 in {len(_SHAPES)} tensors, from 1 trainer to 1 generator"
    )
    harness.conclude(heading, rows, runs.made, as_json=args.json)


if __name__ == "__main__":
    main()
