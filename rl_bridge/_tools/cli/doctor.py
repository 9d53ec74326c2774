"""`rl-bridge doctor`."""

from typing import Annotated

import msgspec
import typer

from ..procs import Supervisor
from ._errors import one_line_errors


def doctor(
    backend: Annotated[
        list[str] | None, typer.Option(help="Try only this backend, and fail unless it works. Repeatable.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Wait here for the trials of another host.")
    ] = None,
    connect: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Try the link to a host that runs --listen.")
    ] = None,
    megabytes: Annotated[int, typer.Option(min=1, max=4096, help="The size of a message, in MiB.")] = 64,
    timeout: Annotated[int, typer.Option(min=1, max=3600, help="Seconds allowed for each backend.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Try each backend between two processes: its rate, or why it cannot work.

    For two hosts, give both the same RL_BRIDGE_TOKEN, and run --listen on one and --connect on the other.

    The exit status is 1 if a backend crashes, hangs or delivers wrong bytes, or if none works.
    """
    if listen and (connect or backend or as_json):
        raise typer.BadParameter(
            "--connect, --backend and --json go on the other host", param_hint="--listen"
        )
    # The supervisor comes first, so that its imports overlap ours.
    with Supervisor(["rl_bridge._tools.doctor"]) as supervisor, one_line_errors():
        from ..doctor import backends, between_hosts, examine, look_around, serve

        known = ["auto", *backends()]
        for name in backend or ():
            if name not in known:
                raise typer.BadParameter(
                    f"there is no backend {name!r}; choose from {', '.join(known)}", param_hint="--backend"
                )
        names = list(dict.fromkeys(backend or (between_hosts() if connect or listen else backends())))
        host, findings = look_around(supervisor), []
        for note in host.notes(names):
            typer.echo(note, err=True)
        if listen:
            raise typer.Exit(0 if serve(supervisor, host, listen, timeout) else 1)
        for finding in examine(supervisor, host, names, megabytes << 20, timeout, connect):
            findings.append(finding)
            if not as_json:
                typer.echo(finding.line(max(map(len, names))))
    if as_json:
        report = {"bytes": megabytes << 20, "host": host, "backends": findings}
        typer.echo(msgspec.json.format(msgspec.json.encode(report)))
    statuses = {finding.status for finding in findings}
    if "failed" in statuses or "ok" not in statuses or (backend and "unavailable" in statuses):
        raise typer.Exit(1)
