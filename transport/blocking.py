"""The same channels for code without an event loop: `with` in place of `async with`, and plain calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, Self, TypeVar

from . import _channel
from ._channel import ChannelStatistics, Message
from ._runtime import EndOfStream, run_blocking

__all__ = ["Listener", "Receiver", "Sender", "connect", "listen"]

_P = ParamSpec("_P")
_Inner = TypeVar("_Inner")
_Outer = TypeVar("_Outer")


class Listener:
    """See `transport.Listener`."""

    def __init__(self, inner: _channel.Listener) -> None:
        self._inner = inner

    @property
    def address(self) -> str:
        return self._inner.address

    def accept(self, *, timeout: float | None = None) -> "Receiver":
        return Receiver(run_blocking(self._inner.accept(timeout=timeout)))


class Sender:
    """See `transport.Sender`."""

    def __init__(self, inner: _channel.Sender) -> None:
        self._inner = inner

    @property
    def backend(self) -> str:
        return self._inner.backend

    def statistics(self) -> ChannelStatistics:
        return self._inner.statistics()

    def send(self, tensors: Mapping[str, Any], meta: Any = None, *, timeout: float | None = None) -> None:
        run_blocking(self._inner.send(tensors, meta, timeout=timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        run_blocking(self._inner.flush(timeout=timeout))


class Receiver:
    """See `transport.Receiver`."""

    def __init__(self, inner: _channel.Receiver) -> None:
        self._inner = inner

    @property
    def backend(self) -> str:
        return self._inner.backend

    def statistics(self) -> ChannelStatistics:
        return self._inner.statistics()

    def recv(self, into: Mapping[str, Any] | None = None, *, timeout: float | None = None) -> Message:
        return run_blocking(self._inner.recv(into, timeout=timeout))

    def close(self) -> None:
        run_blocking(self._inner.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        try:
            return self.recv()
        except EndOfStream:
            raise StopIteration from None


def _for_plain_with(
    opener: Callable[_P, contextlib.AbstractAsyncContextManager[_Inner]], wrap: Callable[[_Inner], _Outer]
) -> Callable[_P, contextlib.AbstractContextManager[_Outer]]:
    @contextlib.contextmanager
    @functools.wraps(opener)
    def opened(*args: _P.args, **kwargs: _P.kwargs) -> Iterator[_Outer]:
        stack = contextlib.AsyncExitStack()  # Ctrl-C may be raised just after the block has been entered
        try:
            yield wrap(run_blocking(stack.enter_async_context(opener(*args, **kwargs))))
        except BaseException as error:
            run_blocking(stack.__aexit__(type(error), error, error.__traceback__))
            raise
        run_blocking(stack.aclose())

    return opened


listen = _for_plain_with(_channel.listen, Listener)
connect = _for_plain_with(_channel.connect, Sender)
