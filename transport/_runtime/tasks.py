"""What code on the I/O thread is built from: owned tasks, change signals and blocking work."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar, TypeVarTuple

import anyio

from .io_thread import current
from .waiting import deadline_of, finished, wake

T = TypeVar("T")
Args = TypeVarTuple("Args")
log = logging.getLogger("transport")
Lock = asyncio.Lock  # anyio's would bind to the loop of the caller that makes it, which may be trio


class Signal:
    """Wakes everyone who waits for some state to change. Bare futures, since every message passes here."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        for waiter in self._waiters:
            wake(waiter)

    async def wait(self, timeout: float = math.inf) -> None:
        """Return at the next change, or after `timeout` seconds."""
        loop = asyncio.get_running_loop()
        self._waiters.add(waiter := loop.create_future())
        timer = None if timeout == math.inf else loop.call_later(timeout, wake, waiter)
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)
            if timer:
                timer.cancel()

    async def until(self, condition: Callable[[], T | None]) -> T:
        while not (value := condition()):
            await self.wait()
        return value


class Tasks:
    """Background tasks whose owner is an object, not a block of code, since calls arrive from other threads."""

    def __init__(self, on_error: Callable[[Exception], None] | None = None) -> None:
        self._scopes: set[anyio.CancelScope] = set()
        self._changed = Signal()
        self._on_error = on_error

    def __len__(self) -> int:
        return len(self._scopes)

    def start(self, function: Callable[[*Args], Awaitable[object]], *args: *Args) -> anyio.CancelScope:
        scope = anyio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    await function(*args)
            except Exception as error:
                if self._on_error:
                    self._on_error(error)
                else:
                    log.exception("a background task failed")
            finally:
                self._scopes.remove(scope)
                self._changed.notify()

        self._scopes.add(scope)
        current().spawn(run)
        return scope

    def cancel(self) -> None:
        for scope in self._scopes:
            scope.cancel()

    async def join(self) -> None:
        await self._changed.until(lambda: not self._scopes)

    async def stop(self) -> None:
        """Cancel every task and wait for it, even when the caller is cancelled."""
        with anyio.CancelScope(shield=True):
            while self._scopes:
                self.cancel()
                await self._changed.wait()


async def in_thread(job: Callable[[], T], abort: Callable[[], None] | None = None, grace: float = 0.0) -> T:
    """Run blocking work, which never outlives this call.

    A cancellation waits `grace` seconds and then calls `abort`. Without `abort` it is held off.
    """
    future = current().workers.submit(job)
    try:
        await finished(future, shield=abort is None)
    except BaseException:
        if abort:
            await finished(future, deadline_of(grace), shield=True)
            if grace and future.done() and not future.exception():
                return future.result()  # the cancellation is raised at the next wait
            abort()
            await finished(future, shield=True)
        raise
    return future.result()


async def together(jobs: Iterable[Callable[[], Awaitable[object]]], grace: float = 0.0) -> None:
    """Run jobs side by side. The first error cancels the others and is raised as it is, not in a group.

    After an error or a cancellation, the jobs that still run have `grace` seconds to end by themselves.
    """
    scopes: list[anyio.CancelScope] = []
    errors: list[Exception] = []

    async def run(job: Callable[[], Awaitable[object]], scope: anyio.CancelScope) -> None:
        with scope:
            try:
                await job()
            except Exception as error:
                errors.append(error)
        scopes.remove(scope)
        ended.notify()

    ended = Signal()
    async with anyio.create_task_group() as group:
        for job in jobs:
            scopes.append(anyio.CancelScope(shield=True))
            group.start_soon(run, job, scopes[-1])
        try:
            await ended.until(lambda: errors or not scopes)
        finally:
            for scope in scopes:
                scope.deadline = anyio.current_time() + grace
    if errors:
        raise errors[0]


async def unless(event: Callable[[], Awaitable[object]], work: Callable[[], Awaitable[object]]) -> bool:
    """Run `work`, but cancel it if `event` comes first. Returns whether it has finished."""
    finished = False

    async def run() -> None:
        nonlocal finished
        await work()
        finished = True
        scope.cancel()

    async def watch() -> None:
        await event()
        scope.cancel()

    with anyio.CancelScope() as scope:
        await together([run, watch])
    return finished


async def within(timeout: float | None, work: Callable[[], Awaitable[T]], late: Callable[[], str]) -> T:
    """Run `work` under a deadline whose TimeoutError says, through `late`, what it was waiting for."""
    if timeout is None:
        return await work()
    with anyio.move_on_after(timeout):
        return await work()
    raise TimeoutError(f"{late()} (timeout={timeout:g} s)")
