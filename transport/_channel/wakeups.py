"""What a channel's callers wait for, whichever thread or loop they are on."""

import os
import select
import threading
from collections import deque
from concurrent.futures import Future

from .._runtime import descriptors, finished, readable
from ..backends import Pipe


class Turn:
    """A fair lock, which costs next to nothing while there is only one caller."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held = False
        self._line: deque[Future[None]] = deque()

    def request(self) -> Future[None] | None:
        """None if the turn was free, and is now taken. Or else what ends when it has been passed on."""
        with self._lock:
            if not self._held:
                self._held = True
                return None
            self._line.append(future := Future[None]())
            return future

    async def wait(self, future: Future[None], deadline: float) -> bool:
        """False, with the request withdrawn, if the deadline came first."""
        taken = False
        try:
            await finished(future, deadline)
            taken = future.done()
        finally:
            if not taken:
                self._withdraw(future)
        return taken

    def _withdraw(self, future: Future[None]) -> None:
        with self._lock:
            if future in self._line:
                return self._line.remove(future)
        return self.release()

    def release(self) -> None:
        with self._lock:
            if not self._line:
                self._held = False
                return
            future = self._line.popleft()
        future.set_result(None)


class Doorbell:
    """Wakes the one caller that waits, for news from another thread or for the pipe.

    All calls but `wait` are made under the lock of its end.
    """

    def __init__(self, pipe: Pipe, lock: threading.Lock) -> None:
        self._lock = lock
        self._either = descriptors.own(select.epoll())
        self._news = descriptors.own(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self._either.register(self._news, select.POLLIN)
        self._either.register(pipe.fileno(), pipe.event)
        self._rung = self._closed = self._listening = False

    def ring(self) -> None:
        if self._listening and not self._rung:
            self._rung = True
            os.eventfd_write(self._news, 1)

    def listen(self, *, to_pipe: bool) -> int:
        """Hear every ring from now on. Returns the descriptor for `wait`, which must follow."""
        self._listening = True
        return self._either.fileno() if to_pipe else self._news

    async def wait(self, fd: int, deadline: float) -> None:
        try:
            await readable(fd, deadline)
        finally:
            with self._lock:
                self._listening = False
                if self._closed:
                    self.close()
                elif self._rung:
                    self._rung = False
                    os.eventfd_read(self._news)

    def close(self) -> None:
        """A loop that waits on a closed descriptor would never wake, so the caller closes them when it leaves."""
        self._closed = True
        self.ring()
        if not (self._listening or self._either.closed):
            self._either.close()
            os.close(self._news)
