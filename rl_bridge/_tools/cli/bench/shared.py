"""What the `bench` commands have in common: two flags, and how a report is printed and judged."""

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console, RenderableType

from .._errors import fail

if TYPE_CHECKING:
    from ...bench.report import Row

Json = Annotated[bool, typer.Option("--json", help="Print JSON, with the time of every round.")]
Check = Annotated[bool, typer.Option("--check", help="Exit with status 1 if a target is missed.")]


def require(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            fail(f"this benchmark needs {package}, from the `bench` extra: pip install 'rl-bridge[bench]'")


def show(report: msgspec.Struct, *parts: RenderableType, json: bool) -> None:
    """Print the report as JSON, or else the parts, which are tables and plain text."""
    if json:
        typer.echo(msgspec.json.format(msgspec.json.encode(report)))
        return
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    for index, part in enumerate(parts):
        if index:
            typer.echo()
        (typer.echo if isinstance(part, str) else console.print)(part)


def check_targets(rows: Sequence["Row"]) -> None:
    if missed := [row.name for row in rows if row.met is False]:
        fail("targets were missed: " + "; ".join(missed))
