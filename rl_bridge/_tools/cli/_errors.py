"""How a command refuses."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import typer

from ..procs import ChildError


def fail(message: str, status: int = 1) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def one_line_errors(status: int = 1) -> Iterator[None]:
    from resilience import Dropped
    from transport import TransportError

    from ..._job import plain

    try:
        yield
    except (TransportError, Dropped, ChildError, OSError, ValueError, LookupError, ImportError) as error:
        fail(plain(" ".join(str(error).split())), status)


def require(what: str, extra: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            fail(f"{what} needs {package}: pip install '.[{extra}]' in rl-bridge's clone")


def check_plot(path: Path) -> None:
    if path.suffix not in (".svg", ".png", ".pdf") or not path.parent.is_dir():
        fail(f"--plot takes a .svg, .png or .pdf file in an existing folder, not {path}")
    require("--plot", "bench", "matplotlib")
