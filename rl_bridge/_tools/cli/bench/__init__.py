"""`rl-bridge bench`."""

import typer

from .recovery import recovery
from .sync import sync
from .transport import transport

app = typer.Typer(no_args_is_help=True, help="Measure rl-bridge beside its peers, on this machine.")
app.command()(sync)
app.command()(transport)
app.command()(recovery)
