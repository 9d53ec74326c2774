"""`rl-bridge demo`."""

import os
import signal
import sys
from typing import Annotated

import typer
from rich.console import Console

from ..procs import ChildError, Supervisor
from ._errors import fail, require

_RL_RANKS = ["rl_bridge._tools.demo.generator", "rl_bridge._tools.demo.trainer"]
_NTP_RANKS = ["rl_bridge._tools.demo.ntp.rank"]
_LLAMA = "transformers.models.llama.modeling_llama"
_PATIENCE = 1800  # seconds for one answer of a rank


def demo(
    model: Annotated[
        str, typer.Option(help="A Hugging Face name, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tp: Annotated[
        int, typer.Option(min=1, max=64, help="Generator ranks, or with --ntp a replica's. Any degree works.")
    ] = 3,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Training steps.", show_default="6, or 12 with --ntp")
    ] = None,
    ntp: Annotated[
        bool,
        typer.Option("--ntp", help="Train two tensor-parallel replicas on text, and kill a training rank."),
    ] = False,
) -> None:
    """Train a model with RL on this machine, while a generator rank is killed and replaced."""
    steps = steps or (12 if ntp else 6)
    if ntp and steps < 3:
        raise typer.BadParameter(
            "--ntp needs at least 3: one for the kill, one while the replacement starts, and one with it",
            param_hint="--steps",
        )
    require("the demo", "models", "transformers")
    console = Console(highlight=False, markup=False, soft_wrap=True)
    environment = {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // (2 * tp if ntp else max(2, tp)))),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # Or torch would end a rank whose peer has died.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking CUDA itself would make it unusable after a fork.
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    preload = [*(_NTP_RANKS if ntp else _RL_RANKS), _LLAMA]
    # Dying on the spot would leave the terminal's cursor hidden.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # The supervisor comes first, so that its imports overlap ours.
    with Supervisor(preload, environment, _PATIENCE) as supervisor:
        with console.status("loading torch and transformers"):
            from ..demo.job import DemoError

            if ntp:
                from ..demo.ntp.story import run
            else:
                from ..demo.story import run
        try:
            run(supervisor, console, model, tp, steps)
        except ChildError as error:
            explained = error.kind == DemoError.__name__  # A traceback would add nothing.
            fail(str(error) if explained else f"{error}\n{error.trace}".strip())
        except (DemoError, TimeoutError) as error:
            fail(str(error))
