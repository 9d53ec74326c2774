"""`rl-bridge status`."""

import contextlib
import json
import signal
import sys
import time
from typing import Annotated

import msgspec
import typer

from ._errors import one_line_errors
from .coordinator import Url

_INTERVAL = 1.0
_CLEAR = "\x1b[H\x1b[2J"


def status(
    url: Url = None,
    watch: Annotated[bool, typer.Option("--watch", help="Look again every second, until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="One JSON object, on one line, for each look.")
    ] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the job, and for each member.")] = 3.0,
) -> None:
    """Show a job's members, degrees, versions, lag, backends, rates and recent drops.

    The job token comes from RL_BRIDGE_TOKEN.
    """
    from ..._job import default_url, observing, plain
    from ..inspect import status as looking
    from ..inspect.display import status_lines

    with one_line_errors(), observing(url or default_url(), timeout) as (io, observer):

        def show(before: str = "") -> None:
            found = io.call_blocking(lambda: looking.status(observer))
            print(json_line(found) if as_json else before + "\n".join(status_lines(found)), flush=True)

        if not watch:
            return show()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
            while True:
                try:
                    show((_CLEAR if sys.stdout.isatty() else "\n") + time.strftime("%H:%M:%S  "))
                except TimeoutError as error:  # the store may come back
                    typer.echo(f"error: {plain(str(error))}", err=True)
                time.sleep(_INTERVAL)


def json_line(value: msgspec.Struct) -> str:
    """In ASCII, since JSON alone lets through some characters that a terminal acts on."""
    return json.dumps(msgspec.to_builtins(value))
