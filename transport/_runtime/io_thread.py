"""The thread that runs all I/O, and the way into it from other threads.

Training and decoding block the caller's loop for seconds, so heartbeats and transfers cannot live on it.
One such thread serves the whole process. It starts with its first user and stops with its last.
"""

import asyncio
import atexit
import contextlib
import contextvars
import os
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import anyio

from . import descriptors
from .faults import fault_point
from .recorder import Dumper
from .waiting import check_cancelled, finished, here, run_blocking
from .workers import Workers

T = TypeVar("T")
Undo = Callable[[T], Awaitable[None]]
_local = threading.local()
_EXIT_SECONDS = 5.0


def current() -> "IoThread":
    """The `IoThread` that this code runs on."""
    io: IoThread = _local.io
    return io


class _Selector(selectors.EpollSelector):
    """Whatever our loop waits on is ours, even a socket that a library has opened for us."""

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        return super().register(descriptors.own(fileobj), events, data)


class IoThread:
    """The process's one event loop for control connections and timers, with its worker threads."""

    _lock: ClassVar = threading.Lock()
    _shared: "ClassVar[IoThread | None]" = None

    def __init__(self) -> None:
        self.workers = Workers()
        self.dumper = Dumper()
        self._pid = os.getpid()
        self._users = 0
        descriptors.parents_only(self)
        descriptors.raise_limit()
        self._loop = asyncio.SelectorEventLoop(descriptors.own(_Selector()))
        descriptors.own(self._loop._csock)  # type: ignore[attr-defined]  # it wakes the loop
        self._stopping = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._calls: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._run, name="rl-bridge-io", daemon=True)
        self._thread.start()

    @classmethod
    def acquire(cls) -> "IoThread":
        with cls._lock:
            if cls._shared is None:
                cls._shared = cls()
            cls._shared._users += 1
            return cls._shared

    def __enter__(self) -> Self:
        """For `with IoThread.acquire() as io`."""
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child, which must leave its parent's objects alone."""
        return self._pid != os.getpid()

    def check_process(self) -> None:
        # A fork clears `_shared`, so testing that first spares a system call.
        if IoThread._shared is not self and self.inherited:
            raise RuntimeError("this object belongs to the process that this one was forked from")

    def release(self) -> None:
        if self.inherited:
            return
        with self._lock:
            self._users -= 1
            if self._users:
                return
            if IoThread._shared is self:
                IoThread._shared = None
        self._stop(None)

    def _stop(self, patience: float | None) -> None:
        self.soon(self._stopping.set)
        self._thread.join(patience)
        self.workers.close()
        self.dumper.close()

    @classmethod
    def _at_exit(cls) -> None:
        """Stop what was left open: a daemon thread that is inside torch at the very end aborts the process."""
        io, cls._shared = cls._shared, None
        if io:
            io._stop(_EXIT_SECONDS)

    @classmethod
    def _after_fork(cls) -> None:
        cls._lock, cls._shared = threading.Lock(), None  # threads do not survive a fork

    def soon(self, function: Callable[..., object], *args: object) -> None:
        """Run a plain function on the I/O thread. From any thread."""
        with contextlib.suppress(RuntimeError):  # the I/O thread has stopped, and with it all that it served
            self._loop.call_soon_threadsafe(function, *args, context=contextvars.Context())

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Start a task. From the I/O thread."""
        task = self._loop.create_task(function())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def call(
        self, function: Callable[[], Awaitable[T]], *, undo: Undo[T] | None = None, shield: bool = False
    ) -> T:
        """Run `function` on the I/O thread. When a cancellation is raised here, the function has ended.

        `undo` takes back a result that was ready just as the caller gave up. `shield` is for clean-ups, which
        run to their end, and which a forked child skips.
        """
        if shield and self.inherited:
            return cast(T, None)
        if not shield:
            await check_cancelled()
        call = _Call(self, function, undo)
        fault_point("call.sent")
        try:
            await finished(call.future, shield=shield)
        except BaseException:
            ended: Future[Any] = call.future if shield else call.withdraw()
            try:
                await finished(ended, shield=True)
            finally:
                ended.exception()  # asyncio's own cancellation goes through shields
            raise
        return call.result()

    def call_blocking(self, function: Callable[[], Awaitable[T]], *, shield: bool = False) -> T:
        """`call` for plain threads, where Ctrl-C is the cancellation."""
        return run_blocking(self.call(function, shield=shield))

    def _run(self) -> None:
        _local.io, here.loop = self, self._loop
        with contextlib.suppress(ImportError):
            import sniffio

            # Where it is installed anyio asks it, and it would not see the loop from a plain callback.
            sniffio.thread_local.name = "asyncio"
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._stopping.wait())
        finally:
            for future in list(self._calls):  # made by another thread while the I/O thread was stopping
                _refuse(future)


atexit.register(IoThread._at_exit)
os.register_at_fork(after_in_child=IoThread._after_fork)


def _refuse(future: Future[Any]) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_exception(
            RuntimeError("this object is closed, or belongs to the process that this one was forked from")
        )


class _Call(Generic[T]):
    def __init__(self, io: IoThread, function: Callable[[], Awaitable[T]], undo: Undo[T] | None) -> None:
        self.future: Future[T] = Future()
        self._io, self._function, self._undo = io, function, undo
        self._scope: anyio.CancelScope | None = None
        io._calls.add(self.future)  # before the check, so that a stopping thread sees one or the other
        self.future.add_done_callback(io._calls.discard)
        if io.inherited or io._stopping.is_set():
            _refuse(self.future)
        else:
            io.soon(io.spawn, self._run)

    def result(self) -> T:
        try:
            return self.future.result()
        finally:
            del self.future  # an error's traceback leads back here, and holds the caller's frames

    def withdraw(self) -> Future[None]:
        return _Call(self._io, self._withdraw, None).future

    async def _run(self) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                self.future.set_result(await self._function())
                return
            self.future.set_exception(InterruptedError("the call was withdrawn"))
        except asyncio.CancelledError:  # the I/O thread is stopping, which is not the caller's cancellation
            _refuse(self.future)
        except BaseException as error:
            self.future.set_exception(error)

    async def _withdraw(self) -> None:
        if self._scope:  # always: tasks start in the order of their calls
            self._scope.cancel()
        await finished(self.future)
        if self._undo and not self.future.exception():
            await self._undo(self.future.result())
