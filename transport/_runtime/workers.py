"""Threads for blocking work: copies, socket streams and calls into backends."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
_IDLE_SECONDS = 20.0
_Inbox = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Workers:
    """An unbounded pool of daemon threads.

    A bound could deadlock two ends of a link in one process, and `ThreadPoolExecutor` would hold up the
    interpreter's exit for a job that waits on a peer.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[threading.Thread, _Inbox]] = []
        self._closed = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            # The thread used last has warm caches, and lets the others time out.
            inbox = self._idle.pop()[1] if self._idle else None
        if inbox is None:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name="rl-bridge-worker", daemon=True).start()
        inbox.put((future, job))
        return future

    def together(self, jobs: Sequence[Callable[[], None]], abort: Callable[[], None]) -> None:
        """Run jobs side by side until all have ended. The first failure calls `abort` and is raised."""
        errors: list[Exception] = []

        def guarded(job: Callable[[], None]) -> None:
            try:
                job()
            except Exception as error:
                errors.append(error)
                abort()

        others = [self.submit(lambda job=job: guarded(job)) for job in jobs[1:]]  # type: ignore[misc]
        if jobs:
            guarded(jobs[0])
        if others:
            wait(others)
        if errors:
            raise errors[0]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, []
        for _, inbox in idle:
            inbox.put(None)
        for thread, _ in idle:
            thread.join()

    def _work(self, inbox: _Inbox) -> None:
        me = (threading.current_thread(), inbox)
        while True:
            try:
                item = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock, contextlib.suppress(ValueError):
                    self._idle.remove(me)
                    return
                continue
            if item is None or not self._run(*item, me):
                return
            del item  # an idle thread must not keep the job's tensors alive

    def _run(self, future: Future[T], job: Callable[[], T], me: tuple[threading.Thread, _Inbox]) -> bool:
        try:
            result = job()
        except BaseException as error:
            rested = self._rest(me)
            future.set_exception(error)
        else:
            rested = self._rest(me)
            future.set_result(result)
        return rested

    def _rest(self, me: tuple[threading.Thread, _Inbox]) -> bool:
        """Become idle before the result is out, so that the next job finds this thread."""
        with self._lock:
            if not self._closed:
                self._idle.append(me)
            return not self._closed
