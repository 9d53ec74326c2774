"""What the public classes share: entering, leaving, and the two ways of waiting."""

import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, Protocol, Self, TypeVar

import anyio

from transport import Closed
from transport._runtime import IoThread

T = TypeVar("T")


class Core(Protocol):
    """The part that lives on the I/O thread."""

    async def open(self) -> None: ...

    async def linger(self) -> None:
        """Before a clean exit, see that nothing is lost by it. Most have nothing to do here."""
        return

    async def aclose(self, cause: BaseException | None) -> None: ...


C = TypeVar("C", bound=Core)
open_cores: list[Core] = []  # of this process
os.register_at_fork(after_in_child=open_cores.clear)


class Front(Generic[C]):
    """The caller's side of a public object, whose core lives on the I/O thread.

    Its methods are coroutines. With `blocking` set they never suspend, and `drive` runs them without a loop.
    """

    def __init__(self, name: str, make: Callable[[], C]) -> None:
        self.blocking = False
        self.attendance: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self.last: C | None = None  # stays after the exit, so that properties can still be read
        self._name, self._make = name, make
        self._io: IoThread | None = None

    @property
    def core(self) -> C:
        if self.last is None:
            raise RuntimeError(f"enter the {self._name} first: use `{'' if self.blocking else 'async '}with`")
        self.io.check_process()
        return self.last

    @property
    def io(self) -> IoThread:
        if self._io is None:
            raise Closed(f"this {self._name} is closed")
        return self._io

    async def enter(self) -> None:
        if self._io:
            raise RuntimeError(f"this {self._name} has been entered already")
        self.last = core = self._make()
        self._io = IoThread.acquire()
        try:
            await self.call(core.open)
            open_cores.append(core)
        except BaseException as error:
            await self.exit(error)
            raise

    async def exit(self, cause: BaseException | None) -> None:
        io, core = self._io, self.last
        if io is None or core is None or io.inherited:
            return
        try:
            if cause is None:
                await self.attend(core.linger)
        finally:
            with contextlib.suppress(ValueError):
                open_cores.remove(core)
            try:
                await self.call(lambda: core.aclose(cause), shield=True)
            finally:
                if self._io is io:  # or another task has left at the same time
                    self._io = None
                    io.release()

    async def call(self, work: Callable[[], Awaitable[T]], *, shield: bool = False) -> T:
        if self.blocking:
            return self.io.call_blocking(work, shield=shield)
        return await self.io.call(work, shield=shield)

    async def attend(self, work: Callable[[], Awaitable[T]]) -> T:
        """A call during which a backend such as NCCL may launch its kernels."""
        with self.attendance:
            return await self.call(work)

    async def read(self, function: Callable[[], T]) -> T:
        """Run a plain function on the I/O thread, where the state does not move."""

        async def run() -> T:
            return function()

        return await self.call(run, shield=True)

    async def outlast(self, wait: Callable[[], Awaitable[object]]) -> None:
        """While an error is on its way to the caller: wait, however often that is interrupted."""
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                with contextlib.suppress(Closed):
                    await self.call(wait, shield=True)
                return

    def task(self) -> int:
        """Names the present thread or task."""
        return threading.get_ident() if self.blocking else anyio.get_current_task().id

    def soon(self, function: Callable[..., object], *args: object) -> None:
        if self._io:
            self._io.soon(function, *args)

    def shield(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.blocking else anyio.CancelScope(shield=True)


class AsyncObject(Generic[C]):
    """The base of the public classes that are entered with `async with`."""

    _front: Front[C]

    async def __aenter__(self) -> Self:
        await self._front.enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._front.exit(error)


A = TypeVar("A", bound=AsyncObject[Any])


class BlockingObject(Generic[A]):
    """One of those for plain `with`. All of its calls block from then on."""

    def __init__(self, inner: A) -> None:
        self._inner = inner
        inner._front.blocking = True

    def __enter__(self) -> Self:
        drive(self._inner.__aenter__())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        drive(self._inner.__aexit__(kind, error, trace))


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    coroutine.close()
    raise TypeError("rl_bridge.blocking cannot await; give it plain functions as hooks")
