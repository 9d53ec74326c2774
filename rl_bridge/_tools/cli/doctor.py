from typing import Annotated

import msgspec
import typer

from ..procs import ChildError, Supervisor


def doctor(
    backend: Annotated[
        list[str] | None, typer.Option(help="Try only this backend, and fail unless it works. Repeatable.")
    ] = None,
    megabytes: Annotated[int, typer.Option(min=1, max=4096, help="The size of a message, in MiB.")] = 64,
    timeout: Annotated[int, typer.Option(min=1, max=3600, help="Seconds allowed for each backend.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Try each backend between two processes on this host: its rate, or why it cannot work.

    The exit status is 1 if a backend crashes, hangs or delivers wrong bytes, or if none works.
    """
    with Supervisor(["rl_bridge._tools.doctor"]) as supervisor:  # First, so that its imports overlap ours.
        from ..doctor import backends, examine

        known = backends()
        for name in backend or ():
            if name not in known:
                raise typer.BadParameter(
                    f"there is no backend {name!r}; choose from {', '.join(known)}", param_hint="--backend"
                )
        names = list(dict.fromkeys(backend or known))
        findings = []
        try:
            for finding in examine(supervisor, names, megabytes << 20, timeout):
                findings.append(finding)
                if not as_json:
                    detail = finding.reason or f"{finding.gigabytes_per_second:.2f} GB/s on {finding.device}"
                    typer.echo(f"{finding.backend:<{max(map(len, names))}}  {finding.status:<11}  {detail}")
        except (ChildError, TimeoutError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode({"bytes": megabytes << 20, "backends": findings})))
    statuses = {finding.status for finding in findings}
    if "failed" in statuses or "ok" not in statuses or (backend and "unavailable" in statuses):
        raise typer.Exit(1)
