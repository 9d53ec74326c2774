from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from ..procs import ChildError, Supervisor
from ._errors import fail

if TYPE_CHECKING:
    from ..doctor import Finding, Host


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
    with Supervisor(["rl_bridge._tools.doctor"]) as supervisor:  # First, so that its imports overlap ours.
        from ..doctor import backends, between_hosts, examine, look_around

        known = ["auto", *backends()]
        for name in backend or ():
            if name not in known:
                raise typer.BadParameter(
                    f"there is no backend {name!r}; choose from {', '.join(known)}", param_hint="--backend"
                )
        names = list(dict.fromkeys(backend or (between_hosts() if connect or listen else backends())))
        findings = []
        try:
            host = look_around(supervisor)
            for note in host.notes(names):
                typer.echo(note, err=True)
            if listen:
                return _serve(supervisor, host, listen, timeout)
            for finding in examine(supervisor, host, names, megabytes << 20, timeout, connect):
                findings.append(finding)
                if not as_json:
                    typer.echo(
                        f"{finding.backend:<{max(map(len, names))}}  {finding.status:<11}  {_detail(finding)}"
                    )
        except (ChildError, TimeoutError) as error:
            fail(str(error))
    if as_json:
        report = {"bytes": megabytes << 20, "host": host, "backends": findings}
        typer.echo(msgspec.json.format(msgspec.json.encode(report)))
    statuses = {finding.status for finding in findings}
    if "failed" in statuses or "ok" not in statuses or (backend and "unavailable" in statuses):
        raise typer.Exit(1)
    return None


def _detail(finding: "Finding") -> str:
    through = f", through {finding.chosen}" if finding.backend == "auto" else ""
    return finding.reason or f"{finding.gigabytes_per_second:.2f} GB/s on {finding.device}{through}"


def _serve(supervisor: Supervisor, host: "Host", address: str, timeout: float) -> None:
    from ..doctor import serve

    failed = False
    for event in serve(supervisor, host, address, timeout):
        if isinstance(event, str):
            typer.echo(f"On the other host, run: rl-bridge doctor --connect {event}")
        else:
            typer.echo(f"error: {event}", err=True)
            failed = True
    raise typer.Exit(failed)
