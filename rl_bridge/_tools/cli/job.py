"""The commands that keep a job, look into it, or drop its members."""

import contextlib
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ._errors import fail, one_line_errors

_INTERVAL = 1.0
_CLEAR = "\x1b[H\x1b[2J"
_VERIFY_STATUS = {"ok": 0, "differs": 1, "unverified": 3}  # 2 is for a bad command line
_ENVVAR = "RL_BRIDGE_URL"
_URL_HELP = "The job's tcp:// or etcd:// URL. By default, the one that `launched()` would use here."
Url = Annotated[str | None, typer.Argument(envvar=_ENVVAR, help=_URL_HELP, show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print each result as one JSON object, on one line.")]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for the job, and for each member.")]


def coordinator(
    address: Annotated[
        str,
        typer.Argument(
            envvar=_ENVVAR, help="host:port to listen on. Any host but loopback needs RL_BRIDGE_TOKEN."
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


def exclude(
    url: Url = None,
    group: Annotated[
        str | None, typer.Option(help="A generator group, or a training replica as 'replica N'.")
    ] = None,
    trainer: Annotated[bool, typer.Option("--trainer", help="The trainer, in place of a group.")] = False,
    rank: Annotated[int | None, typer.Option(help="One rank, as now numbered. Without it, all.")] = None,
    reason: Annotated[str, typer.Option(help="Shown to the member, and in the trainer's reports.")] = "",
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the job.")] = 10.0,
) -> None:
    """Drop a rank, a group or the trainer from a running job. The job token comes from RL_BRIDGE_TOKEN."""
    if trainer == (group is not None):
        fail("pass either --group NAME or --trainer", 2)

    from ..._job import default_url, plain
    from ...blocking import Job

    with one_line_errors(), Job(url or default_url(), timeout=timeout) as job:
        for member in job.exclude(group, rank, reason=reason):
            role = "a spare" if member.rank is None else f"rank {member.rank}"
            team = {"trainer": "the trainer", "replica": group}.get(member.role, f"group {group!r}")
            typer.echo(f"excluded {role} of {team} at {plain(member.address)}")


def status(
    url: Url = None,
    watch: Annotated[bool, typer.Option("--watch", help="Look again every second, until Ctrl-C.")] = False,
    as_json: Json = False,
    timeout: Timeout = 3.0,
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
            _print(found, status_lines(found), as_json, before)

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


def trace(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[DIR_OR_URL]", envvar=_ENVVAR, help=f"A folder of dumps, or: {_URL_HELP}"),
    ] = None,
    as_json: Json = False,
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a timeline for ui.perfetto.dev.")
    ] = None,
    timeout: Timeout = 3.0,
) -> None:
    """Say which member has died, is frozen or slow, or never published or applied, and who waits on it.

    For a URL, the job token comes from RL_BRIDGE_TOKEN.
    """
    from transport._link import check_seconds

    from ..._job import default_url
    from ..trace import evidence, verdict
    from ..trace.perfetto import timeline

    logging.getLogger("resilience").setLevel(logging.ERROR)  # an outage that matters ends in an error
    with one_line_errors():
        check_seconds("timeout", timeout)
        source = source or default_url()
        collect = evidence.from_job if "://" in source else evidence.from_directory
        found = collect(source, timeout)
        cases, notes = verdict.cases(found)
        result = verdict.verdict(found, cases, notes)
        if perfetto:
            perfetto.write_bytes(timeline(found, cases))
    _print(result, verdict.lines(result), as_json)


def verify(
    url: Url = None,
    as_json: Json = False,
    timeout: Annotated[
        float,
        typer.Option(help="Seconds to wait for a silent member, or for a rank that cannot be compared yet."),
    ] = 5.0,
) -> None:
    """Compare checksums of every generator's live weights with the version that was published.

    The status is 0 if all are equal, 1 if a tensor differs, and 3 if something could not be compared.
    """
    from ..._job import default_url
    from ..inspect import verifying
    from ..inspect.display import verify_lines

    with one_line_errors(_VERIFY_STATUS["unverified"]):
        result = verifying.verify(url or default_url(), timeout=timeout)
    _print(result, verify_lines(result), as_json)
    raise typer.Exit(_VERIFY_STATUS[result.verdict])


def _print(result: msgspec.Struct, lines: Iterable[str], as_json: bool, before: str = "") -> None:
    """JSON is in ASCII, since it would otherwise let through some characters that a terminal acts on."""
    print(json.dumps(msgspec.to_builtins(result)) if as_json else before + "\n".join(lines), flush=True)
