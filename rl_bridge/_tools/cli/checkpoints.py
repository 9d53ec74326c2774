"""`rl-bridge publish` and `rl-bridge pull`."""

import contextlib
import enum
import signal
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console, RenderableType

from ._errors import one_line_errors, require

_URL = typer.Option("--url", envvar="RL_BRIDGE_URL", help="The job's coordinator or etcd.")


class _Dtype(enum.StrEnum):
    bfloat16 = enum.auto()
    float16 = enum.auto()
    float32 = enum.auto()


def publish(
    source: Annotated[str, typer.Argument(help="A safetensors file, an index, a folder or a hub name.")],
    url: Annotated[str | None, _URL] = None,
    version: Annotated[int, typer.Option(min=0, help="The version number to give it.")] = 0,
    prefix: Annotated[str, typer.Option(help="Put this before each tensor's name.")] = "",
    groups: Annotated[int | None, typer.Option(min=1, help="Exit once so many groups have it.")] = None,
    snapshot: Annotated[bool, typer.Option(help="Serve from memory, instead of from the files.")] = True,
) -> None:
    """Serve a checkpoint as a trainer would, until SIGINT or SIGTERM.

    Without --url, start a coordinator on loopback. The URL is printed once the checkpoint is on offer.
    """
    require("publish", "models", "safetensors", "huggingface_hub")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with one_line_errors(), contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        from ..._job import plain
        from ...blocking import Coordinator, Publisher
        from ..checkpoints.reading import Checkpoint

        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        checkpoint = Checkpoint(source)
        weights = {prefix + name: tensor for name, tensor in checkpoint.tensors.items()}
        if tied := checkpoint.tied_head():
            weights["lm_head.weight"] = weights[prefix + tied]
        url = url or stack.enter_context(Coordinator()).url
        publisher = stack.enter_context(Publisher(url, snapshot=snapshot))
        with console.status("Publishing"):
            update = publisher.publish(weights, version=version)
        del weights, checkpoint
        print(plain(url), flush=True)
        told: set[str] = set()
        while groups is None or len(told) < groups:
            report = update.wait(min_groups=len(told) + 1)
            for name, outcome in (dict.fromkeys(report.delivered, "has it") | report.dropped).items():
                if name not in told:
                    told.add(name)
                    console.print(f"group {name!r}: {plain(outcome)}")
        if len(report.delivered) < groups:
            raise ValueError(f"only {len(report.delivered)} of {groups} groups have applied the checkpoint")


def pull(
    folder: Annotated[
        Path, typer.Argument(help="Where to write model.safetensors. No other file is deleted.")
    ],
    url: Annotated[str | None, _URL] = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for a version to be on offer.")] = 60,
    dtype: Annotated[_Dtype | None, typer.Option(help="Cast floating-point weights to this.")] = None,
    partial: Annotated[bool, typer.Option(help="Leave out tensors that nobody holds any more.")] = False,
) -> None:
    """Write the job's current version as a checkpoint, atomically, and print its number."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with one_line_errors():
        import torch
        from rich.progress import DownloadColumn, Progress

        from resilience._membership import new_id

        from ..._job import default_url, plain
        from ...blocking import Subscriber
        from ..checkpoints.contents import published_entries
        from ..checkpoints.files import SINGLE
        from ..checkpoints.superseding import supersede
        from ..checkpoints.writing import new_checkpoint

        folder.mkdir(parents=True, exist_ok=True)
        url = url or default_url()
        entries = published_entries(url, timeout, getattr(torch, dtype) if dtype else None, partial)
        with (
            new_checkpoint(folder / SINGLE, entries) as tensors,
            Subscriber(url, tensors, group=f"pull-{new_id()[:8]}", staging=False, serve=False) as subscriber,
        ):
            total = sum(tensor.nbytes for tensor in tensors.values())

            class Bar(Progress):
                def get_renderable(self) -> RenderableType:
                    fetched = min(subscriber.statistics().bytes_fetched, total)  # Counted before a cast.
                    for task in self.task_ids:
                        self.update(task, completed=fetched if subscriber.version is None else total)
                    return super().get_renderable()

            with Bar(*Bar.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as bar:
                bar.add_task("Fetching", total=total)
                version = subscriber.sync(timeout=timeout)
        for path in supersede(folder, entries):
            typer.echo(plain(f"kept a file of the older checkpoint as {path}"), err=True)
        print(version)
