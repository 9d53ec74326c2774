"""The same channels for code without an event loop: `with` in place of `async with`, and plain calls."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch

from . import _channel
from ._channel import MAX_MESSAGE_BYTES, Blocking, ChannelStatistics, Message
from ._link import LEASE, Settings
from ._runtime import EndOfStream

__all__ = ["Listener", "Receiver", "Sender", "connect", "listen"]

_T = TypeVar("_T")


@contextlib.contextmanager
def listen(
    address: str = "127.0.0.1:0",
    *,
    backend: str | Sequence[str] = "auto",
    token: str | bytes | None = None,
    lease: float = LEASE,
    max_message_bytes: int = MAX_MESSAGE_BYTES,
    device: torch.device | str | None = None,
) -> Iterator["Listener"]:
    """See `transport.listen`."""
    settings = Settings.checked(backend, token, lease, device)
    opening = _channel.listening(address, settings, max_message_bytes, device is not None, Blocking())
    with _entered(opening) as listener:
        yield Listener(listener)


@contextlib.contextmanager
def connect(
    address: str,
    *,
    backend: str | Sequence[str] = "auto",
    token: str | bytes | None = None,
    lease: float = LEASE,
    linger: float = 30.0,
    timeout: float | None = None,
    device: torch.device | str | None = None,
) -> Iterator["Sender"]:
    """See `transport.connect`."""
    settings = Settings.checked(backend, token, lease, device)
    with _entered(_channel.connected(address, settings, linger, timeout, Blocking())) as sender:
        yield Sender(sender)


@contextlib.contextmanager
def _entered(block: contextlib.AbstractAsyncContextManager[_T]) -> Iterator[_T]:
    value = Blocking.run(block.__aenter__())
    try:
        yield value
    except BaseException as error:
        Blocking.run(block.__aexit__(type(error), error, error.__traceback__))
        raise
    Blocking.run(block.__aexit__(None, None, None))


class Listener:
    """See `transport.Listener`."""

    def __init__(self, inner: _channel.Listener) -> None:
        self._inner = inner

    @property
    def address(self) -> str:
        return self._inner.address

    def accept(self, *, timeout: float | None = None) -> "Receiver":
        return Receiver(Blocking.run(self._inner.accept(timeout=timeout)))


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
        Blocking.run(self._inner.send(tensors, meta, timeout=timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        Blocking.run(self._inner.flush(timeout=timeout))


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
        return Blocking.run(self._inner.recv(into, timeout=timeout))

    def close(self) -> None:
        Blocking.run(self._inner.aclose())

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
