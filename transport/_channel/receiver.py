"""The receiving end of a channel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from .._link import check_timeout
from .._runtime import Closed, EndOfStream, recording
from .arrivals import RecvRequest
from .end import ChannelStatistics
from .receiving import Receiving


@dataclass(frozen=True, eq=False)
class Message:
    """What one call of `send` has sent."""

    tensors: dict[str, torch.Tensor]
    meta: Any


class Receiver:
    """Made by `Listener.accept`. Iterating yields messages until the sender closes cleanly."""

    def __init__(self, end: Receiving) -> None:
        self._end, self._closed = end, False

    @property
    def backend(self) -> str:
        """The name of the backend that moves the bytes."""
        return self._end.link.name

    def statistics(self) -> ChannelStatistics:
        """Also after the channel has closed."""
        return self._end.statistics()

    async def recv(self, into: Mapping[str, Any] | None = None, *, timeout: float | None = None) -> Message:
        """The next message. Tensors named in `into` are filled in place, and the others are made.

        If `into` does not fit the message, a ValueError is raised and the message stays next in line.
        """
        if self._closed:
            raise Closed("this receiver is closed")
        if into is not None and type(into) is not dict and not isinstance(into, Mapping):
            raise TypeError(f"into must be a mapping from name to tensor, not {type(into).__name__}")
        check_timeout(timeout)
        arrival = await self._end.recv(RecvRequest(into), timeout)
        return Message(arrival.tensors, arrival.meta)

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            with self._end.io as io:  # which `accept` has acquired
                await io.call(lambda: close(self._end), shield=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.recv()
        except EndOfStream:
            raise StopAsyncIteration from None


async def close(end: Receiving) -> None:
    await end.aclose()
    await recording.stop(end.recorder)
