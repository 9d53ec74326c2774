"""`rl-bridge goodput`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from ._errors import check_plot, fail, one_line_errors


def _option(text: str, default: str) -> Any:
    """The simulator holds the defaults, and importing it loads torch."""
    return typer.Option(help=text, show_default=default)


def goodput(
    context: typer.Context,
    gpus: Annotated[int, typer.Option(help="GPUs in the cluster.")],
    tp: Annotated[int, typer.Option(help="GPUs in a whole tensor-parallel group.")],
    failed: Annotated[float | None, typer.Option(help="The fraction that is down, like 0.001.")] = None,
    failure_rate: Annotated[
        float | None, typer.Option(help="Failures of one GPU in a day, in place of --failed.")
    ] = None,
    repair_rate: Annotated[float | None, _option("One over the mean days to repair.", "0.255")] = None,
    pp: Annotated[int | None, _option("TP groups in a replica.", "8")] = None,
    batch: Annotated[int | None, _option("Samples in a whole replica's step.", "8")] = None,
    heads: Annotated[int | None, _option("Attention heads, dealt out whole.", "an even split")] = None,
    power_cap: Annotated[float | None, _option("For ntp_boost, as a multiple of TDP.", "1.3")] = None,
    power_exponent: Annotated[float | None, _option("Power is the speed-up to this power.", "1.58")] = None,
    pause_seconds: Annotated[
        float | None, _option("What a failure or a repair costs a job that does not restart.", "0")
    ] = None,
    restart_seconds: Annotated[float | None, _option("From a failure to training again.", "300")] = None,
    checkpoint_seconds: Annotated[float | None, _option("Between checkpoints.", "900")] = None,
    seed: Annotated[int, typer.Option(help="Of the sampled failures.")] = 0,
    plot: Annotated[Path | None, typer.Option(help="Draw a sweep into this .svg, .png or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each policy's fraction as JSON.")] = False,
) -> None:
    """Simulate a training cluster's goodput when GPUs fail: restart, drop, ntp and ntp_boost."""
    if (failed is None) == (failure_rate is None):
        fail("give either --failed or --failure-rate")
    if plot:
        check_plot(plot)

    from ..goodput.simulator import POLICIES, REPAIR_RATE, Cluster, failed_at, simulate

    options = {f.name: value for f in fields(Cluster) if (value := context.params[f.name]) is not None}
    with one_line_errors():
        if failure_rate is not None:
            options["failed"] = failed_at(failure_rate, options.get("repair_rate", REPAIR_RATE))
        cluster = Cluster(**options)
        result = simulate(cluster, seed)
        if plot:
            from ..goodput.plot import draw

            draw(cluster, seed, plot)

    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(result)))
        return
    unused = f" and {gpus % tp} unused" if gpus % tp else ""
    typer.echo(
        f"simulated: {cluster.groups:,} x {tp} GPUs{unused}, {100 * cluster.failed:.3g}% failed, "
        f"{cluster.failures_per_day:,.1f} failures a day\n"
    )
    for policy, meaning in POLICIES.items():
        typer.echo(f"{policy:<10}{result[policy]:>8.2%}  {meaning}")
    typer.echo(
        f"\nassumed: a restart takes {cluster.restart_seconds:g} s, with a checkpoint every "
        f"{cluster.checkpoint_seconds:g} s; the other policies pause for {cluster.pause_seconds:g} s"
    )
