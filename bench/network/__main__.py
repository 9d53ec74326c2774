"""Time syncs between hosts on 1 Gbit/s links, verify every byte, and exit with status 1 if a target is missed."""

from bench import harness
from rl_bridge._tools.bench.sync.workload import of_model

from . import cluster
from .rows import ROWS
from .runs import Runs
from .truth import Truth

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = harness.parser("bench.network", __doc__, ROWS)
    parser.add_argument("--rounds", type=int, default=3, help="timed syncs per method, after a warm-up")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    with cluster.supervisor() as supervisor:
        workload = of_model(_MODEL, 1, 1)
        with Truth(workload) as truth:
            runs = Runs(supervisor, workload, truth, args.rounds)
            rows = harness.measured(ROWS, args.only, runs)
    heading = f"{_MODEL}: {workload.nbytes / 1e6:.0f} MB of bf16, on links of {cluster.RATE}"
    harness.conclude(heading, rows, runs.made, as_json=args.json)


if __name__ == "__main__":
    main()
