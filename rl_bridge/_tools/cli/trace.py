"""`rl-bridge trace`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from ._errors import one_line_errors
from .coordinator import URL_HELP
from .status import json_line


def trace(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[DIR_OR_URL]", envvar="RL_BRIDGE_URL", help=f"A folder of dumps, or: {URL_HELP}"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The verdict as one JSON object.")] = False,
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a timeline for ui.perfetto.dev.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the job, and for each member.")] = 3.0,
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
        found = (
            evidence.from_job(source, timeout)
            if "://" in source
            else evidence.from_directory(Path(source), timeout)
        )
        cases, notes = verdict.cases(found)
        result = verdict.verdict(found, cases, notes)
        if perfetto:
            perfetto.write_bytes(timeline(found, cases))
    print(json_line(result) if as_json else "\n".join(verdict.lines(result)))
