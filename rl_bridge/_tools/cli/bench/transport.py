from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ...procs import ChildError, Supervisor
from .._errors import check_plot, fail
from .shared import Check, Json


def transport(
    only: Annotated[
        list[str] | None,
        typer.Option(help="A backend or a peer to measure. May be given several times.", show_default="all"),
    ] = None,
    max_mib: Annotated[float, typer.Option(min=0.004, help="Leave out messages larger than this.")] = 1024,
    sweep: Annotated[bool, typer.Option(help="Without it, only 4 KiB, 256 MiB and 10,000 x 4 KiB.")] = True,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds for each size, after a warm-up.")] = 7,
    plot: Annotated[Path | None, typer.Option(help="Draw the sweep into this .svg, .png or .pdf.")] = None,
    json: Json = False,
    check: Check = False,
) -> None:
    """Time tensors from one process to another, from 4 KiB to 1 GiB, and rollouts to an inbox. Bytes are verified."""
    if plot:
        check_plot(plot)

    # The supervisor comes first, so that its imports overlap ours.
    with (
        Supervisor(["rl_bridge._tools.bench.transport.suite"]) as supervisor,
        Console(stderr=True).status("loading") as status,
    ):
        from ...bench.report import check_targets, show, table
        from ...bench.transport import rollouts, suite
        from ...bench.transport.measure import Series

        names = [*(entry.name for entry in suite.ENTRIES), *rollouts.METHODS]
        if unknown := [name for name in only or () if name not in names]:
            fail(f"there is no backend or peer {unknown[0]!r}; choose from {', '.join(names)}")
        loads = [*(suite.SWEEP if sweep else [suite.SMALL, suite.LARGE]), suite.MANY]
        if not (loads := [load for load in loads if load.nbytes <= max_mib * suite.MIB]):
            fail(f"--max-mib {max_mib:g} leaves no message to measure")
        entries = [entry for entry in suite.ENTRIES if entry.name in (only or names)]
        fan_ins = [name for name in rollouts.METHODS if name in (only or names)]
        try:
            report = suite.run(
                supervisor,
                entries,
                loads,
                fan_ins,
                rounds=rounds,
                progress=lambda n: status.update(f"measuring: {n}"),
            )
        except (ChildError, TimeoutError) as error:
            fail(str(error))

    heading = f"{report.machine}; medians of {rounds} rounds, bytes verified"
    ran: list[Series | rollouts.FanIn] = [*report.series, *report.rollouts]
    skipped = [f"skipped {series.name}: {series.absent}" for series in ran if series.absent]
    show(report, heading, *suite.tables(report), table(report.rows), *skipped, json=json)
    if plot:
        from ...bench.transport.plot import draw

        draw(report, plot)
    if check:
        check_targets(report.rows)
