"""How a caller waits for another thread or for a descriptor: on asyncio, on trio, or by blocking its thread.

A call is written once, as a coroutine that waits only through this module. Under `run_blocking` these waits
block instead of suspending, and Ctrl-C is the cancellation. Deadlines are on the clock of `time.monotonic`,
and a wait that reaches one simply returns.
"""

import asyncio
import contextlib
import functools
import math
import select
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

T = TypeVar("T")
_BURST = 4 << 20  # the bytes after which calls that never had to wait let other tasks run


class _ThisThread(threading.local):
    loop: asyncio.AbstractEventLoop | None = None  # on the I/O thread, which need not ask anyio for it
    blocking = False
    burst = 0
    pressed = interruptible = False

    def press_ctrl_c(self, *_: object) -> None:
        self.pressed = True
        if self.interruptible:
            self.check_ctrl_c()

    def check_ctrl_c(self) -> None:
        if self.pressed:
            self.pressed = self.interruptible = False
            raise KeyboardInterrupt


here = _ThisThread()


def run_blocking(call: Coroutine[Any, Any, T]) -> T:
    """Run a call without an event loop. Ctrl-C is held until its next wait, or its end.

    Raised at just any line, it could cut a message in two, leave work running unseen on the I/O thread, or
    leave a future's lock held for good. A handler that the program has installed stays in place.
    """
    outer = here.blocking, here.interruptible  # a signal handler may make a call while another waits
    main = threading.current_thread() is threading.main_thread()
    if held := main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, here.press_ctrl_c)
    try:
        here.blocking, here.interruptible = True, False
        call.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    finally:
        here.blocking, here.interruptible = outer
        if held:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        here.check_ctrl_c()
    raise AssertionError("a blocking call has suspended")


def deadline_of(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


async def check_cancelled() -> None:
    if here.blocking:
        here.check_ctrl_c()
    else:
        await anyio.lowlevel.checkpoint_if_cancelled()


async def share_loop(nbytes: int) -> None:
    """Let other tasks run now and then. A turn of the loop takes longer than a small message."""
    here.burst = burst = here.burst + nbytes
    if burst >= _BURST:
        here.burst = 0
        if not here.blocking:
            await anyio.lowlevel.cancel_shielded_checkpoint()


async def readable(fd: int, deadline: float) -> None:
    here.burst = 0
    if here.blocking:
        poll = select.poll()
        poll.register(fd, select.POLLIN)
        _block(lambda seconds: poll.poll(seconds * 1000), deadline, shield=False)
    else:
        await _suspend(anyio.wait_readable(fd), deadline, shield=False)


async def finished(future: Future[Any], deadline: float = math.inf, *, shield: bool = False) -> None:
    """Wait for a future that another thread completes. With `shield`, a cancellation waits too."""
    if here.blocking:  # even if it is done: a Ctrl-C that is held must come while the result can be put back
        done = threading.Lock()  # an interrupted wait on the future itself could leave its condition held
        done.acquire()
        future.add_done_callback(lambda _: done.release())
        _block(lambda seconds: done.acquire(timeout=seconds), deadline, shield)
    elif not future.done():
        await _suspend(_waiter_for(future), deadline, shield)


def _block(wait: Callable[[float], object], deadline: float, shield: bool) -> None:
    try:
        if not shield:
            here.interruptible = True
            here.check_ctrl_c()
        while not wait(min(max(deadline - time.monotonic(), 0.0), 3600.0)) and time.monotonic() < deadline:
            pass
    finally:
        here.interruptible = False


async def _suspend(wait: Awaitable[None], deadline: float, shield: bool) -> None:
    if deadline == math.inf and not shield:
        return await wait
    with anyio.move_on_after(deadline - time.monotonic(), shield=shield):
        return await wait


def _waiter_for(future: Future[Any]) -> Awaitable[None]:
    # anyio's own way in would block the other thread until this loop runs.
    token: Any = here.loop or anyio.lowlevel.current_token().native_token
    waiter: Awaitable[None]
    if isinstance(token, asyncio.AbstractEventLoop):
        waiter = token.create_future()
        schedule = functools.partial(token.call_soon_threadsafe, wake, waiter)
    else:
        event = anyio.Event()
        waiter, schedule = event.wait(), functools.partial(token.run_sync_soon, event.set)

    def done(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the waiting loop has ended
            schedule()

    future.add_done_callback(done)
    return waiter


def wake(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)
