"""How a channel's caller waits: on its own event loop, or on its own thread.

The calls are written once, as coroutines. With a `Blocking` caller they never suspend.
"""

import abc
import contextlib
import math
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from .._runtime import IoThread, Undo, descriptors, finished
from ..backends import Pipe

T = TypeVar("T")
_BURST = 4 << 20  # the cost of the messages after which calls that never had to wait let other tasks run


class Caller(abc.ABC):
    """Deadlines are on the clock of `time.monotonic`. A wait that reaches one simply returns."""

    @abc.abstractmethod
    async def call(
        self,
        io: IoThread,
        work: Callable[[], Awaitable[T]],
        *,
        undo: Undo[T] | None = None,
        shield: bool = False,
    ) -> T: ...

    @abc.abstractmethod
    async def readable(self, fd: int, deadline: float) -> None: ...

    @abc.abstractmethod
    async def finished(self, future: Future[None], deadline: float) -> None: ...

    @abc.abstractmethod
    async def start(self) -> None:
        """Raise a cancellation that is pending."""

    @abc.abstractmethod
    async def share(self, cost: int) -> None:
        """Let other tasks run now and then. A turn of the loop takes longer than a small message."""


class Awaiting(Caller):
    """On asyncio or trio."""

    def __init__(self) -> None:
        self._burst = 0

    async def call(
        self,
        io: IoThread,
        work: Callable[[], Awaitable[T]],
        *,
        undo: Undo[T] | None = None,
        shield: bool = False,
    ) -> T:
        return await io.call(work, undo=undo, shield=shield)

    async def readable(self, fd: int, deadline: float) -> None:
        self._burst = 0
        await _by(deadline, anyio.wait_readable(fd))

    async def finished(self, future: Future[None], deadline: float) -> None:
        await _by(deadline, finished(future))

    async def start(self) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def share(self, cost: int) -> None:
        self._burst += cost
        if self._burst >= _BURST:
            self._burst = 0
            await anyio.lowlevel.cancel_shielded_checkpoint()


async def _by(deadline: float, wait: Awaitable[None]) -> None:
    if deadline == math.inf:
        return await wait
    with anyio.move_on_after(deadline - time.monotonic()):
        return await wait


class _CtrlC(threading.local):
    """Raised at just any line, it could cut a message in two. So it is held until the next wait, or the call's end."""

    pressed = allowed = False

    def handle(self, *_: object) -> None:
        self.pressed = True
        if self.allowed:
            self.check()

    def check(self) -> None:
        if self.pressed:
            self.pressed = self.allowed = False
            raise KeyboardInterrupt


_ctrl_c = _CtrlC()


@contextlib.contextmanager
def _swapped(old: Any, new: Any) -> Iterator[None]:
    """Put a handler of Ctrl-C in place of another, unless the program has installed its own."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) != old:
        yield
        return
    signal.signal(signal.SIGINT, new)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, old)


class Blocking(Caller):
    """On a plain thread, where Ctrl-C is the cancellation."""

    @staticmethod
    def run(call: Coroutine[Any, Any, T]) -> T:
        try:
            with _swapped(signal.default_int_handler, _ctrl_c.handle):
                call.send(None)
        except StopIteration as done:
            result: T = done.value
            return result
        finally:
            _ctrl_c.check()
        raise AssertionError("a blocking call has suspended")

    async def call(
        self,
        io: IoThread,
        work: Callable[[], Awaitable[T]],
        *,
        undo: Undo[T] | None = None,
        shield: bool = False,
    ) -> T:
        if shield:
            return io.call_blocking(work, shield=True)
        with _swapped(_ctrl_c.handle, signal.default_int_handler):  # the I/O thread holds it in its own way
            _ctrl_c.check()
            return io.call_blocking(work, undo=undo)

    async def readable(self, fd: int, deadline: float) -> None:
        poll = select.poll()
        poll.register(fd, select.POLLIN)
        self._wait(lambda seconds: poll.poll(seconds * 1000), deadline)

    async def finished(self, future: Future[None], deadline: float) -> None:
        done = threading.Lock()  # an interrupted wait on the future itself could leave its condition held
        done.acquire()
        future.add_done_callback(lambda _: done.release())
        self._wait(lambda seconds: done.acquire(timeout=seconds), deadline)

    def _wait(self, wait: Callable[[float], object], deadline: float) -> None:
        _ctrl_c.allowed = True
        try:
            _ctrl_c.check()
            wait(min(max(deadline - time.monotonic(), 0.0), 3600.0))
        finally:
            _ctrl_c.allowed = False

    async def start(self) -> None:
        _ctrl_c.check()

    async def share(self, cost: int) -> None:
        pass


def deadline_of(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


class Turn:
    """A fair lock for callers on any threads and loops, which costs next to nothing while there is only one."""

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

    async def wait(self, future: Future[None], deadline: float, caller: Caller) -> bool:
        """False, with the request withdrawn, if the deadline came first."""
        try:
            while not future.done() and time.monotonic() < deadline:
                await caller.finished(future, deadline)
        except BaseException:
            self._withdraw(future)
            raise
        if not (taken := future.done()):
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
    """Wakes the one caller that waits, for news from another thread or for the pipe. Used under its end's lock."""

    def __init__(self, pipe: Pipe) -> None:
        self._either = descriptors.own(select.epoll())
        self.news = descriptors.own(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self.news_or_pipe = self._either.fileno()
        self._either.register(self.news, select.POLLIN)
        self._either.register(pipe.fileno(), pipe.event)
        self._rung = self._closed = self._listening = False

    def ring(self) -> None:
        if self._listening and not self._rung:
            self._rung = True
            os.eventfd_write(self.news, 1)

    def listen(self) -> None:
        """Before a wait."""
        self._listening = True

    def leave(self) -> None:
        """After a wait, however it ended."""
        self._listening = False
        if self._closed:
            self.close()
        elif self._rung:
            self._rung = False
            os.eventfd_read(self.news)

    def close(self) -> None:
        """A loop that waits on a closed descriptor would never wake, so the caller closes them when it leaves."""
        self._closed = True
        self.ring()
        if not (self._listening or self._either.closed):
            self._either.close()
            os.close(self.news)


async def wait_for_pipe(pipe: Pipe, seconds: float) -> None:
    """For the I/O thread, which looks again after `seconds`, since the caller may take what it was waiting for."""
    with anyio.move_on_after(seconds):
        await (anyio.wait_readable if pipe.event == select.POLLIN else anyio.wait_writable)(pipe.fileno())
