"""The `rl-bridge` command. Each command imports torch only once it runs."""

from typing import Annotated

import typer

from ... import __version__
from . import bench
from .checkpoints import publish, pull
from .demo import demo
from .doctor import doctor
from .goodput import goodput
from .job import coordinator, exclude, status, trace, verify
from .plan import plan

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in coordinator, demo, doctor, exclude, goodput, plan, publish, pull, status, trace, verify:
    app.command()(command)
app.add_typer(bench.app, name="bench")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"rl-bridge {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Exact, fault-tolerant weight sync from RL trainers to generators."""


def main() -> None:
    app(prog_name="rl-bridge")
