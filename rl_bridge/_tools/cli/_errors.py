"""How a command refuses."""

import importlib.util
from pathlib import Path
from typing import NoReturn

import typer


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


def check_plot(path: Path) -> None:
    if path.suffix not in (".svg", ".png", ".pdf") or not path.parent.is_dir():
        fail(f"--plot takes a .svg, .png or .pdf file in an existing folder, not {path}")
    if importlib.util.find_spec("matplotlib") is None:
        fail("--plot needs matplotlib, from the `bench` extra: pip install 'rl-bridge[bench]'")
