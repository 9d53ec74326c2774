import os
import signal
from typing import Annotated

import typer

from ._errors import one_line_errors

URL_HELP = "The job's tcp:// or etcd:// URL. By default, the one that `launched()` would use here."
Url = Annotated[str | None, typer.Argument(envvar="RL_BRIDGE_URL", help=URL_HELP, show_default=False)]


def coordinator(
    address: Annotated[
        str,
        typer.Argument(
            envvar="RL_BRIDGE_URL",
            help="host:port to listen on. Any host but loopback needs RL_BRIDGE_TOKEN.",
        ),
    ] = "127.0.0.1:0",
) -> None:
    """Keep a job's membership: print its URL, and serve until SIGINT or SIGTERM.

    Given an etcd:// URL, check that etcd answers, print the URL and exit.
    """
    # A pipe, so that a signal during the imports or the shutdown raises nothing.
    stopped, stop = os.pipe()
    os.set_blocking(stop, False)
    signal.set_wakeup_fd(stop, warn_on_full_buffer=False)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)

    from resilience._membership.store import is_etcd

    from ..._job import plain
    from ...blocking import Coordinator

    with one_line_errors(), Coordinator(address) as running:
        print(plain(running.url), flush=True)
        if not is_etcd(address):
            os.read(stopped, 1)
