"""What the benchmarks in this folder share: their flags, their processes, running the chosen rows, and the report."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from rich.console import RenderableType

from rl_bridge._tools.bench.harness import Bench
from rl_bridge._tools.bench.report import Report, Row
from rl_bridge._tools.procs import ChildError, Supervisor

T = TypeVar("T")


def parser(program: str, description: str | None, rows: Iterable[str]) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(f"python -m {program}", description=description)
    made.add_argument("--only", action="append", choices=list(rows), help="may be given several times")
    made.add_argument("--json", action="store_true", help="print JSON, with every round")
    return made


def run(
    args: argparse.Namespace,
    heading: str,
    rows: Mapping[str, Callable[[Bench], Iterator[Row]]],
    *,
    rounds: int = 1,
    preload: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
) -> None:
    """A whole benchmark whose rows need only a `Bench`. Without `preload`, each process does its own imports."""
    with Supervisor(preload, env) as supervisor:
        bench = Bench(supervisor, rounds)
        results = measured(rows, args.only, bench)
    conclude(heading, results, bench.runs, as_json=args.json)


def measured(rows: Mapping[str, Callable[[T], Iterator[Row]]], only: list[str] | None, given: T) -> list[Row]:
    """A row that fails counts as missed, and the others still run."""
    results = []
    for name in dict.fromkeys(only or rows):
        print(f"measuring: {name}", file=sys.stderr, flush=True)
        try:
            results += rows[name](given)
        except (ChildError, TimeoutError) as error:
            print(getattr(error, "trace", ""), end="", file=sys.stderr)
            results.append(Row(name, None, "", str(error), met=False))
    return results


def conclude(heading: str, rows: list[Row], runs: object, *appendix: RenderableType, as_json: bool) -> None:
    report = Report(heading, rows, {"workload": heading, "runs": runs}, appendix)
    report.show(json=as_json)
    report.check()
