from typing import Annotated

import typer
from rich.console import Console

from ...procs import ChildError, Supervisor
from .._errors import fail
from .shared import Check, Json, require

_TRAINERS = 2
# What transformers would otherwise import in each rank, on building its first model.
_PRELOAD = ["rl_bridge._tools.bench.recovery.ranks", "transformers.models.llama.modeling_llama"]


def recovery(
    model: Annotated[
        str, typer.Option(help="A Hugging Face name, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    generators: Annotated[int, typer.Option(min=2, max=64, help="Ranks in the group before one dies.")] = 8,
    backend: Annotated[
        list[str] | None, typer.Option(help="May be given several times.", show_default="auto and tcp")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed deaths per backend, after a warm-up.")] = 3,
    json: Json = False,
    check: Check = False,
) -> None:
    """Time a group from the SIGKILL of a rank to its next token, beside a relaunch from a checkpoint."""
    require("safetensors", "transformers")

    # The supervisor comes first, so that its imports overlap ours.
    with Supervisor(_PRELOAD) as supervisor, Console(stderr=True).status("loading") as status:
        from ...bench.recovery import suite
        from ...bench.report import check_targets, show, table
        from ...bench.sync.workload import of_model

        try:
            workload = of_model(model, _TRAINERS, generators)
        except Exception as error:  # The hub, transformers and safetensors each have errors of their own.
            fail(
                f"cannot use the model {model!r}: {error}\n"
                "--model takes a Hugging Face name, or a folder with config.json and safetensors."
            )
        try:
            report = suite.run(
                supervisor,
                workload,
                list(dict.fromkeys(backend or ["auto", "tcp"])),
                rounds=rounds,
                progress=lambda name: status.update(f"measuring: {name}"),
            )
        except (ChildError, TimeoutError, ValueError) as error:
            fail(str(error))

    heading = (
        f"{report.model}: {report.nbytes / 1e6:,.1f} MB of bf16, from TP {generators} to {generators - 1}\n"
        f"{report.machine}; medians of {rounds} rounds, every byte verified"
    )
    show(report, heading, table(report.rows), json=json)
    if check:
        check_targets(report.rows)
