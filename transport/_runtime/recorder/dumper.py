"""The thread that writes dumps. It alone touches the disk, so one that is full or hung holds up nothing else."""

import contextlib
import logging
import math
import os
import queue
import re
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..faults import fault_point
from .format import SUFFIX
from .ring import BaseRecorder

log = logging.getLogger("transport")
PATIENCE = 1.0  # seconds for which entering and leaving wait for the disk
_TICK = 0.1
_CLOSED_KEPT = 64
# Bytes a second that one owner may write: after a failure, while it is busy, and while nothing happens.
_URGENT_RATE, _BUSY_RATE, _IDLE_RATE = 2e6, 1e5, 2e4

_closed: deque[Path] = deque()
os.register_at_fork(after_in_child=_closed.clear)  # those are the parent's to delete


@dataclass(eq=False)
class _File:
    recorder: BaseRecorder[Any]
    path: Path
    waiters: deque[Future[None]] = field(default_factory=deque)
    urgent: bool = False
    complained: bool = False
    changes: int = -1
    size: int = 0
    written: float = -math.inf
    changed: float = 0.0
    due_if_changed: float = -math.inf
    due_anyway: float = -math.inf  # that it goes on writing shows that it is not frozen

    def due(self) -> float:
        if self.waiters:
            return -math.inf
        if self.urgent:
            return self.written + self.size / _URGENT_RATE
        return self.due_anyway if self.changes == self.recorder.changes else self.due_if_changed


class Dumper:
    """Called from the I/O thread. The thread starts with the first recorder that has somewhere to go."""

    def __init__(self) -> None:
        self._files: dict[BaseRecorder[Any], _File] = {}
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._writing_since = math.inf
        self._stopping = False

    def add(self, recorder: BaseRecorder[Any]) -> None:
        if not (directory := os.environ.get("RL_BRIDGE_TRACE_DIR")):
            return
        name = re.sub(r"[^A-Za-z0-9_]+", "-", recorder.owner.label).strip("-")[:80]
        with contextlib.suppress(OSError):  # the caller may change its directory later
            directory = os.path.abspath(os.path.expanduser(directory))
        file = self._files[recorder] = _File(recorder, Path(directory, f"{name}.{recorder.owner.id}{SUFFIX}"))

        def alarm() -> None:
            if not file.urgent:
                file.urgent = True
                self._wake.put(None)

        recorder.alarm = alarm
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="rl-bridge-trace", daemon=True)
            self._thread.start()

    def flush(self, recorder: BaseRecorder[Any]) -> Future[None] | None:
        """Ends once a dump has been tried. None if there is nothing to wait for, or the disk hangs."""
        if (file := self._files.get(recorder)) is None or self._hung:
            return None
        future: Future[None] = Future()
        file.waiters.append(future)
        self._wake.put(None)
        return future

    def retire(self, recorder: BaseRecorder[Any]) -> None:
        """While the disk hangs, closed recorders must not pile up."""
        if self._hung and sum(other.closed for other in list(self._files)) > _CLOSED_KEPT:
            self._files.pop(recorder, None)

    def close(self) -> None:
        """What is still open here was left so until the end of the process."""
        if self._thread:
            for recorder in list(self._files):
                recorder.close_at_exit()
            self._stopping = True
            self._wake.put(None)
            self._thread.join(0 if self._hung else 2 * PATIENCE)

    @property
    def _hung(self) -> bool:
        return time.monotonic() - self._writing_since > PATIENCE

    def _run(self) -> None:
        while True:
            stopping = self._stopping
            for file in list(self._files.values()):
                if stopping or file.due() <= time.monotonic():
                    self._dump(file)
            if stopping:
                return
            due = min((file.due() for file in list(self._files.values())), default=math.inf)
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=min(max(due - time.monotonic(), 0.001), _TICK))

    def _dump(self, file: _File) -> None:
        recorder, now = file.recorder, time.monotonic()
        self._writing_since, file.urgent = now, False
        waiting, last = len(file.waiters), recorder.closed
        if file.changes != recorder.changes:
            file.changes, file.changed = recorder.changes, now
        interval = max(
            0.5, min(file.size / _IDLE_RATE, max(now - file.changed, file.size / _BUSY_RATE), 10.0)
        )
        try:
            data = recorder.dump(interval)
            file.size = len(data)
            _replace(file.path, data)
        except Exception as error:
            if not file.complained:
                log.warning("cannot write the trace %s, and going on without: %s", file.path, error)
            file.complained = True
        if last:
            self._files.pop(recorder, None)
            _closed.append(file.path)
            if len(_closed) > _CLOSED_KEPT:
                with contextlib.suppress(OSError):
                    _closed.popleft().unlink()
        file.written, self._writing_since = time.monotonic(), math.inf
        file.due_if_changed = file.written + min(max(_TICK, file.size / _BUSY_RATE), 2.0, interval)
        file.due_anyway = file.written + interval
        fault_point("dump.written", file)
        for _ in range(len(file.waiters) if last else waiting):
            file.waiters.popleft().set_result(None)


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.tmp")
    try:
        try:
            partial.write_bytes(data)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
