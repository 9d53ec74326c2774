from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from ...procs import ChildError, Supervisor
from .._errors import fail
from .shared import Check, Json, require

if TYPE_CHECKING:
    from ...bench.sync.workload import Workload

_SYNTHETIC_MEGABYTES, _SYNTHETIC_TENSORS = 256, 256


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def sync(
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face name, or a folder.", show_default="SmolLM2-135M-Instruct"),
    ] = None,
    megabytes: Annotated[
        float | None, typer.Option(min=0, help="Move this much random data in place of a model.")
    ] = None,
    tensors: Annotated[
        int | None, typer.Option(min=1, help="Move this many random tensors in place of a model.")
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            help="May be given several times. Scaling is measured on the first.", show_default="auto and tcp"
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed syncs per method, after a warm-up.")] = 7,
    trainers: Annotated[int, typer.Option(min=1, max=64, help="Row-sharded trainer ranks.")] = 2,
    generators: Annotated[int, typer.Option(min=1, max=64, help="Tensor-parallel generator ranks.")] = 2,
    device: Annotated[Device, typer.Option(help="Where the weights are.")] = Device.cpu,
    json: Json = False,
    check: Check = False,
) -> None:
    """Time a bf16 weight sync, from `publish` to the last `apply`, and verify every byte."""
    random = megabytes is not None or tensors is not None
    if random and model is not None:
        fail("--megabytes and --tensors stand in for a model: give either them or --model")
    require("safetensors")
    if not random:
        require("transformers")

    # The supervisor comes first, so that its imports overlap ours.
    with (
        Supervisor(["rl_bridge._tools.bench.sync.suite"]) as supervisor,
        Console(stderr=True).status("loading") as status,
    ):
        import torch

        from ...bench.report import check_targets, show, table
        from ...bench.sync import suite

        if device is Device.cuda and not torch.cuda.is_available():
            fail("--device cuda needs a GPU that torch can use, and there is none")
        load = (
            _random(megabytes, tensors, trainers, generators)
            if random
            else _model(model, trainers, generators)
        )
        try:
            report = suite.run(
                supervisor,
                load,
                list(dict.fromkeys(backend or ["auto", "tcp"])),
                rounds=rounds,
                device=device.value,
                progress=lambda name: status.update(f"measuring: {name}"),
            )
        except (ChildError, TimeoutError) as error:
            fail(str(error))

    heading = (
        f"{report.model}: {report.nbytes / 1e6:,.1f} MB of bf16 in {report.tensors} tensors, "
        f"from {trainers} trainers to {generators} generators, on {device}\n"
        f"{report.machine}; medians of {rounds} rounds, every byte verified"
    )
    show(report, heading, table(report.rows), json=json)
    if check:
        check_targets(report.rows)


def _random(megabytes: float | None, tensors: int | None, trainers: int, generators: int) -> "Workload":
    from ...bench.sync.workload import synthetic

    try:
        nbytes = int((_SYNTHETIC_MEGABYTES if megabytes is None else megabytes) * 1e6)
        return synthetic(nbytes, tensors or _SYNTHETIC_TENSORS, trainers, generators)
    except (ValueError, OverflowError) as error:
        fail(f"cannot make the random tensors: {error}")


def _model(model: str | None, trainers: int, generators: int) -> "Workload":
    from ...bench.sync.workload import of_model

    name = model or "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return of_model(name, trainers, generators)
    except Exception as error:  # The hub, transformers and safetensors each have errors of their own.
        fail(
            f"cannot use the model {name!r}: {error}\n--model takes a Hugging Face name, or a folder with "
            "config.json and safetensors. --megabytes 256 needs neither a model nor a network."
        )
