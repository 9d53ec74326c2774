"""What the flight recorder costs. Switching it on and off would show only noise, so it is timed where it runs."""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from resilience._membership import Team, Witness
from transport._runtime.recorder import BaseRecorder, Dumper

_RECORDING = [
    (BaseRecorder, "operation"),
    (BaseRecorder, "end"),
    (BaseRecorder, "note"),
    (Witness, "heard"),
    (Team, "note_progress"),
]


class Lap(msgspec.Struct):
    seconds: float
    recording: float  # Processor time, as is `dumping`.
    dumping: float


class Stopwatch:
    """For the rest of this process's life. Its own overhead counts against the recorder."""

    def __init__(self, folder: str) -> None:
        os.environ["RL_BRIDGE_TRACE_DIR"] = folder
        self._recording: list[float] = []
        self._dumping: list[float] = []
        self._inside: set[int] = set()
        self._started = time.monotonic()
        for owner, name in _RECORDING:
            setattr(owner, name, self._timed(getattr(owner, name), self._recording))
        Dumper._dump = self._timed(Dumper._dump, self._dumping)  # type: ignore[method-assign]

    def lap(self) -> Lap:
        before, self._started = self._started, time.monotonic()
        return Lap(self._started - before, _drain(self._recording), _drain(self._dumping))

    def _timed(self, function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if (thread := threading.get_ident()) in self._inside:
                return function(*args, **kwargs)
            self._inside.add(thread)
            start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                times.append(time.thread_time() - start)
                self._inside.remove(thread)

        return timed


def _drain(times: list[float]) -> float:
    return sum((times.pop() for _ in range(len(times))), 0.0)
