from typing import Annotated

import typer

from ._errors import fail, one_line_errors
from .coordinator import Url


def exclude(
    url: Url = None,
    group: Annotated[
        str | None, typer.Option(help="A generator group, or a training replica as 'replica N'.")
    ] = None,
    trainer: Annotated[bool, typer.Option("--trainer", help="The trainer, in place of a group.")] = False,
    rank: Annotated[
        int | None, typer.Option(help="One rank, as now numbered. Without it, all of them.")
    ] = None,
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
