"""A benchmark's figures beside their targets, as a table or as JSON."""

import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from rich.console import Console, RenderableType
from rich.table import Table

from .harness import cores


class Row(msgspec.Struct):
    """`value` is None where it could not be measured, and `met` where there is no target."""

    name: str
    value: float | None
    unit: str
    detail: str
    bound: Literal["at least", "at most"] = "at least"
    target: float | None = None
    met: bool | None = None

    def __post_init__(self) -> None:
        if self.target is not None:
            self.met = self.value is not None and (
                self.value >= self.target if self.bound == "at least" else self.value <= self.target
            )


def speed_up(name: str, ours: float, theirs: float, target: float | None) -> Row:
    """Of two times in seconds, as is `cost`."""
    return Row(name, theirs / ours, "times", f"{ms(ours)} against {ms(theirs)}", "at least", target)


def cost(name: str, ours: float, base: float, target: float | None) -> Row:
    return Row(name, ours / base, "times", f"{ms(ours)} against {ms(base)}", "at most", target)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1}f} ms"


class Machine(msgspec.Struct):
    processor: str
    cores: int
    gpus: list[str]
    torch: str

    def __str__(self) -> str:
        return ", ".join([f"{self.cores} cores of {self.processor}", *self.gpus, f"torch {self.torch}"])


def machine() -> Machine:
    with open("/proc/cpuinfo") as lines:
        models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return Machine(models[0] if models else platform.machine(), cores(), gpus, str(torch.__version__))


def table(rows: Sequence[Row]) -> Table:
    result = Table("", "Measured", "Target", "", "From", box=None, pad_edge=False)
    for column in result.columns[1:4]:
        column.no_wrap = True
    for row in rows:
        sign = ">=" if row.bound == "at least" else "<="
        result.add_row(
            row.name,
            "not run" if row.value is None else _amount(row.value, row.unit),
            "" if row.target is None else f"{sign} {_amount(row.target, row.unit)}",
            {True: "[green]met", False: "[red]MISSED", None: ""}[row.met],
            row.detail,
        )
    return result


@dataclass
class Report:
    heading: str
    rows: list[Row]
    data: dict[str, Any]  # For JSON, which has these in place of the heading and the appendix.
    appendix: Sequence[RenderableType] = ()

    def show(self, *, json: bool) -> None:
        if json:
            everything = {"machine": machine(), "rows": self.rows, **self.data}
            print(msgspec.json.format(msgspec.json.encode(everything)).decode())
            return
        console = Console(highlight=False)
        if not console.is_terminal:
            console.width = 180
        print(self.heading, machine(), sep="\n")
        for part in table(self.rows), *self.appendix:
            print()
            (print if isinstance(part, str) else console.print)(part)

    def check(self) -> None:
        if missed := [row.name for row in self.rows if row.met is False]:
            sys.exit("error: targets were missed: " + "; ".join(missed))


def _amount(value: float, unit: str) -> str:
    return f"{value:.3g}x" if unit == "times" else f"{value:.0f} {unit}"
