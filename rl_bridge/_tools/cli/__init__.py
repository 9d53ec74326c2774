"""The `rl-bridge` command. Each command has a module, and imports torch only once it runs."""

from typing import Annotated

import typer

from ... import __version__
from . import bench
from .checkpoints import publish, pull
from .coordinator import coordinator
from .demo import demo
from .doctor import doctor
from .exclude import exclude
from .goodput import goodput
from .plan import plan
from .status import status
from .trace import trace
from .verify import verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(coordinator)
app.command()(demo)
app.command()(doctor)
app.command()(exclude)
app.command()(goodput)
app.command()(plan)
app.command()(publish)
app.command()(pull)
app.command()(status)
app.command()(trace)
app.command()(verify)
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
