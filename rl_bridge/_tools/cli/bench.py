"""`rl-bridge bench`."""

import contextlib
import enum
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from ..procs import Supervisor
from ._errors import check_plot, fail, one_line_errors, require

if TYPE_CHECKING:
    from ..bench.harness import Bench
    from ..bench.sync.workload import Workload

app = typer.Typer(no_args_is_help=True, help="Measure rl-bridge beside its peers, on this machine.")

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_HELP = "A Hugging Face name, or a folder."
_BACKENDS = ["auto", "tcp"]
_SYNTHETIC_MEGABYTES, _SYNTHETIC_TENSORS = 256, 256
_RECOVERY_TRAINERS = 2
_LLAMA = "transformers.models.llama.modeling_llama"  # Or each rank would import it with its first model.
Json = Annotated[bool, typer.Option("--json", help="Print JSON, with the time of every round.")]
Check = Annotated[bool, typer.Option("--check", help="Exit with status 1 if a target is missed.")]


class _Device(enum.StrEnum):
    cpu = enum.auto()
    cuda = enum.auto()


@app.command()
def sync(
    model: Annotated[str | None, typer.Option(help=_MODEL_HELP, show_default=_MODEL)] = None,
    megabytes: Annotated[
        float | None, typer.Option(min=0, help="Move this much random data in place of a model.")
    ] = None,
    tensors: Annotated[
        int | None, typer.Option(min=1, help="Move this many random tensors in place of a model.")
    ] = None,
    backend: Annotated[
        list[str], typer.Option(help="Repeatable. Scaling is measured on the first.")
    ] = _BACKENDS,
    rounds: Annotated[int, typer.Option(min=1, help="Timed syncs per method, after a warm-up.")] = 7,
    trainers: Annotated[int, typer.Option(min=1, max=64, help="Row-sharded trainer ranks.")] = 2,
    generators: Annotated[int, typer.Option(min=1, max=64, help="Tensor-parallel generator ranks.")] = 2,
    device: Annotated[_Device, typer.Option(help="Where the weights are.")] = _Device.cpu,
    json: Json = False,
    check: Check = False,
) -> None:
    """Time a bf16 weight sync, from `publish` to the last `apply`, and verify every byte."""
    random = megabytes is not None or tensors is not None
    if random and model is not None:
        fail("--megabytes and --tensors stand in for a model: give either them or --model")
    require("this benchmark", "bench", "safetensors", *([] if random else ["transformers"]))
    with _bench(rounds, "rl_bridge._tools.bench.sync.suite") as bench:
        import torch

        from ..bench.sync import suite, workload

        if device is _Device.cuda and not torch.cuda.is_available():
            fail("--device cuda needs a GPU that torch can use, and there is none")
        if random:
            try:
                nbytes = int((_SYNTHETIC_MEGABYTES if megabytes is None else megabytes) * 1e6)
                load = workload.synthetic(nbytes, tensors or _SYNTHETIC_TENSORS, trainers, generators)
            except (ValueError, OverflowError) as error:
                fail(f"cannot make the random tensors: {error}")
        else:
            hint = " --megabytes 256 needs neither a model nor a network."
            load = _model(model or _MODEL, trainers, generators, hint)
        report = suite.run(bench, load, list(dict.fromkeys(backend)), device.value)
    report.show(json=json)
    if check:
        report.check()


@app.command()
def transport(
    only: Annotated[
        list[str] | None, typer.Option(help="A backend or a peer to measure. Repeatable.", show_default="all")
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
    with _bench(rounds, "rl_bridge._tools.bench.transport.suite") as bench:
        from ..bench.transport import suite

        report = suite.run(bench, only or (), max_mib, sweep=sweep)
    report.show(json=json)
    if plot:
        from ..bench.transport.plot import draw

        draw(report, plot)
    if check:
        report.check()


@app.command()
def recovery(
    model: Annotated[str, typer.Option(help=_MODEL_HELP)] = _MODEL,
    generators: Annotated[int, typer.Option(min=2, max=64, help="Ranks in the group before one dies.")] = 8,
    backend: Annotated[list[str], typer.Option(help="Repeatable.")] = _BACKENDS,
    rounds: Annotated[int, typer.Option(min=1, help="Timed deaths per backend, after a warm-up.")] = 3,
    json: Json = False,
    check: Check = False,
) -> None:
    """Time a group from the SIGKILL of a rank to its next token, beside a relaunch from a checkpoint."""
    require("this benchmark", "bench", "safetensors", "transformers")
    with _bench(rounds, "rl_bridge._tools.bench.recovery.ranks", _LLAMA) as bench:
        from ..bench.recovery import suite

        report = suite.run(bench, _model(model, _RECOVERY_TRAINERS, generators), list(dict.fromkeys(backend)))
    report.show(json=json)
    if check:
        report.check()


@contextlib.contextmanager
def _bench(rounds: int, *preload: str) -> Iterator["Bench"]:
    # The supervisor comes first, so that its imports overlap ours.
    with (
        Supervisor(preload) as supervisor,
        Console(stderr=True).status("loading") as status,
        one_line_errors(),
    ):
        from ..bench.harness import Bench

        yield Bench(supervisor, rounds, lambda what: status.update(f"measuring: {what}"))


def _model(name: str, trainers: int, generators: int, hint: str = "") -> "Workload":
    from ..bench.sync.workload import of_model

    try:
        return of_model(name, trainers, generators)
    except Exception as error:  # The hub, transformers and safetensors each have errors of their own.
        fail(
            f"cannot use the model {name!r}: {error}\n"
            f"--model takes a Hugging Face name, or a folder with config.json and safetensors.{hint}"
        )
