"""What the benchmarks share: their processes, a job for those to join, and a quiet machine to time them on."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import blocking
from ..procs import Supervisor

WARM_UP = 3  # Syncs, after which plans are made and every reused buffer has been touched.
_IDLE, _LONGEST_REST = 0.04, 30  # seconds


@dataclass
class Bench:
    """One call of a benchmark."""

    supervisor: Supervisor
    rounds: int = 1  # Timed ones, after a warm-up.
    progress: Callable[[str], object] = lambda what: None
    runs: dict[str, Any] = field(default_factory=dict)  # Every round behind the figures, for --json.

    @contextlib.contextmanager
    def job(self) -> Iterator[str]:
        """The URL of a new coordinator. Every child is killed at the end."""
        with blocking.Coordinator("127.0.0.1:0") as coordinator:
            try:
                yield coordinator.url
            finally:
                self.supervisor.kill_all()


def cores() -> int:
    return len(os.sched_getaffinity(0))


def share_cores(ranks: int) -> None:
    torch.set_num_threads(max(1, cores() // ranks))


def sleep_until(moment: float) -> None:
    """On the monotonic clock, which all processes share."""
    time.sleep(max(0, moment - time.monotonic()))


def rest() -> None:
    """Wait until this process is idle. Work left over from one round would slow whatever is timed next."""
    deadline = time.monotonic() + _LONGEST_REST
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE)
        if time.process_time() - before < _IDLE / 10:
            return
