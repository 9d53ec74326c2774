"""Runs the chosen rows, and prints them beside their targets."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import msgspec
from rich.console import Console

from rl_bridge._tools.bench.report import Row, machine, table
from rl_bridge._tools.procs import ChildError

T = TypeVar("T")


def parser(program: str, description: str | None, rows: Iterable[str]) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(f"python -m {program}", description=description)
    made.add_argument("--only", action="append", choices=list(rows), help="may be given several times")
    made.add_argument("--json", action="store_true", help="print JSON, with every round")
    return made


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


def conclude(heading: str, rows: list[Row], runs: object, *, as_json: bool) -> None:
    if as_json:
        report = {"workload": heading, "machine": machine(), "rows": rows, "runs": runs}
        print(msgspec.json.format(msgspec.json.encode(report).decode()))
    else:
        print(f"{heading}\n{machine()}\n")
        console = Console(highlight=False)
        if not console.is_terminal:
            console.width = 180
        console.print(table(rows))
    if missed := [row.name for row in rows if row.met is False]:
        sys.exit("error: targets were missed: " + "; ".join(missed))
