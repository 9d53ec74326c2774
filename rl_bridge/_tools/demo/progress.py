"""What a demo shows while the user waits."""

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


class Bar(Progress):
    """Only on a terminal, and gone at the end."""

    def __init__(self, console: Console, steps: int) -> None:
        columns = SpinnerColumn(), BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}")
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._bar = self.add_task("starting the processes", total=steps)

    def doing(self, what: str, done: int) -> None:
        self.update(self._bar, description=what, completed=done)


def hardware(gpus: int) -> str:
    return f"CUDA ({gpus} GPU{'s' * (gpus > 1)})" if gpus else "the CPU"
