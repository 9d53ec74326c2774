"""A benchmark's figures beside their targets, as a table or as JSON."""

import os
import platform
import sys
from collections.abc import Sequence
from typing import Literal

import msgspec
import torch
from rich.console import Console, RenderableType
from rich.table import Table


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


def cores() -> int:
    return len(os.sched_getaffinity(0))


def table(rows: Sequence[Row]) -> Table:
    result = Table("", "Measured", "Target", "", "From", box=None, pad_edge=False)
    for column in result.columns[1:4]:
        column.no_wrap = True
    for row in rows:
        result.add_row(
            row.name,
            "not run" if row.value is None else _amount(row.value, row.unit),
            ""
            if row.target is None
            else f"{'>=' if row.bound == 'at least' else '<='} " + _amount(row.target, row.unit),
            {True: "[green]met", False: "[red]MISSED", None: ""}[row.met],
            row.detail,
        )
    return result


def show(report: object, *parts: RenderableType, json: bool) -> None:
    """Print the report as JSON, or else the parts, which are tables and plain text."""
    if json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
        return
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 180
    for index, part in enumerate(parts):
        if index:
            print()
        (print if isinstance(part, str) else console.print)(part)


def check_targets(rows: Sequence[Row]) -> None:
    if missed := [row.name for row in rows if row.met is False]:
        sys.exit("error: targets were missed: " + "; ".join(missed))


def _amount(value: float, unit: str) -> str:
    return f"{value:.3g}x" if unit == "times" else f"{value:.0f} {unit}"
