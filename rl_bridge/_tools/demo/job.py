"""What both demos share: the job that their ranks join, and what the user sees of it."""

import contextlib
from collections.abc import Iterator

import msgspec
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ... import blocking
from ..ranks import meeting_file


class DemoError(Exception):
    """The demo cannot go on, for a reason that the message gives in full."""


class Job(msgspec.Struct):
    url: str
    folder: str
    meeting: str  # for a process group


class Screen(Progress):
    """Rows and notes, above a bar that is only on a terminal and is gone at the end."""

    def __init__(self, console: Console, steps: int) -> None:
        columns = SpinnerColumn(), BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}")
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._bar = self.add_task("starting the processes", total=steps)

    def doing(self, what: str, done: int) -> None:
        self.update(self._bar, description=what, completed=done)

    def note(self, what: str) -> None:
        self.console.print(f"     {what}", style="yellow")


@contextlib.contextmanager
def running(
    console: Console, model: str, folder: str, ranks: str, steps: int
) -> Iterator[tuple[Job, Screen]]:
    gpus = torch.cuda.device_count()
    hardware = f"CUDA ({gpus} GPU{'s' * (gpus > 1)})" if gpus else "the CPU"
    console.print(f"{model} in float32 on {hardware}: {ranks}\n")
    with (
        Screen(console, steps) as screen,
        blocking.Coordinator("127.0.0.1:0") as job,
        meeting_file() as meeting,
    ):
        yield Job(job.url, folder, meeting), screen
