"""What the public classes share: entering, leaving, argument checks, and the two ways of waiting."""

import contextlib
import operator
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import anyio
import torch

from resilience import LayoutError
from resilience._membership.store import check_url
from transport import Closed
from transport._link import Settings, check_seconds
from transport._runtime import IoThread

from .role import Joining

T = TypeVar("T")


class Core(Protocol):
    """The part that lives on the I/O thread."""

    async def open(self) -> None: ...

    async def linger(self) -> None: ...

    async def aclose(self, cause: BaseException | None) -> None: ...


C = TypeVar("C", bound=Core)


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
        if self._io is None:
            raise Closed(f"this {self._name} is closed")
        self._io.check_process()
        return self.last

    async def enter(self) -> None:
        if self._io:
            raise RuntimeError(f"this {self._name} has been entered already")
        self.last = core = self._make()
        self._io = IoThread.acquire()
        try:
            await self.call(core.open)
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
            try:
                await self.call(lambda: core.aclose(cause), shield=True)
            finally:
                if self._io is io:  # or another task has left at the same time
                    self._io = None
                    io.release()

    async def call(self, work: Callable[[], Awaitable[T]], *, shield: bool = False) -> T:
        if self._io is None:
            raise Closed(f"this {self._name} is closed")
        if self.blocking:
            return self._io.call_blocking(work, shield=shield)
        return await self._io.call(work, shield=shield)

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

    def caller(self) -> int:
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


def whole_number(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if not least <= number < 1 << 63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, not {number}")
    return number


def seat(rank: Any, world_size: Any) -> tuple[int, int]:
    rank = whole_number("rank", rank, -(1 << 62))
    world_size = whole_number("world_size", world_size, -(1 << 62))
    if not 0 <= rank < world_size:
        raise LayoutError(f"rank={rank} does not exist with world_size={world_size}: ranks count from 0")
    return rank, world_size


def seconds(name: str, value: float | None) -> float | None:
    return None if value is None else check_seconds(name, value)


def device_or_none(device: torch.device | str | None) -> torch.device | None:
    return None if device is None else Settings.checked(device=device).device


def joining(
    url: str,
    backend: str | Sequence[str],
    token: str | bytes | None,
    lease: float,
    device: torch.device | None,
    address: str | None,
    linger: float,
    join_timeout: float | None,
) -> Joining:
    check_url(url)
    settings = Settings.checked(backend, token, lease, device)
    return Joining(
        url, settings, address, check_seconds("linger", linger), seconds("join_timeout", join_timeout)
    )


def label(name: str, value: str | None) -> str | None:
    if value is not None and not (isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable()):
        raise ValueError(f"{name} must be printable text of 1 to 200 characters, not {value!r}")
    return value
