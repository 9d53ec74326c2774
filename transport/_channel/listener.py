"""Accepting channels."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Sequence

import torch

from .._link import LEASE, Connection, Link, Server, Service, Settings, check_timeout
from .._runtime import Closed, IoThread, Signal, recording, within
from . import protocol
from .callers import Awaiting, Caller
from .receiver import Receiver, close
from .receiving import Receiving
from .statistics import new_recorder

_BACKLOG = 128


@contextlib.asynccontextmanager
async def listen(
    address: str = "127.0.0.1:0",
    *,
    backend: str | Sequence[str] = "auto",
    token: str | bytes | None = None,
    lease: float = LEASE,
    max_message_bytes: int = protocol.MAX_MESSAGE_BYTES,
    device: torch.device | str | None = None,
) -> AsyncIterator["Listener"]:
    """Listen for senders. Receivers that were accepted outlive the block, and are closed on their own."""
    settings = Settings.checked(backend, token, lease, device)
    async with listening(address, settings, max_message_bytes, device is not None, Awaiting()) as listener:
        yield listener


@contextlib.asynccontextmanager
async def listening(
    address: str, settings: Settings, max_message_bytes: int, device_named: bool, caller: Caller
) -> AsyncIterator["Listener"]:
    if type(max_message_bytes) is not int or not 0 <= max_message_bytes < 1 << 63:
        raise ValueError(f"max_message_bytes must be a whole number of bytes, not {max_message_bytes!r}")
    end = _Listening(settings, max_message_bytes, settings.device if device_named else None)
    io = IoThread.acquire()
    try:
        await caller.call(io, lambda: end.server.open(address))
        yield Listener(end, caller)
    finally:
        try:
            await caller.call(io, end.aclose, shield=True)
        finally:
            io.release()


class Listener:
    """Made by `listen`."""

    def __init__(self, end: "_Listening", caller: Caller) -> None:
        self._end, self._caller = end, caller

    @property
    def address(self) -> str:
        """What to pass to `connect`."""
        return self._end.server.address

    async def accept(self, *, timeout: float | None = None) -> Receiver:
        """The receiver of the next sender. Peers that fail the handshake are logged and never show up here."""
        end = self._end
        end.check_open()
        check_timeout(timeout)
        # For the receiver, and now: another task may close the listener meanwhile.
        io = IoThread.acquire()
        try:
            with end.settings.attendance:
                accepted = await self._caller.call(
                    io,
                    lambda: within(timeout, end.accept, lambda: f"no sender has connected to {self.address}"),
                    undo=end.put_back,
                )
        except BaseException:
            io.release()
            raise
        return Receiver(io, accepted, type(self._caller)())


class _Listening:
    """The listener's state, on the I/O thread."""

    def __init__(self, settings: Settings, max_message_bytes: int, device: torch.device | None) -> None:
        self.settings, self._max_bytes, self._device = settings, max_message_bytes, device
        self.server = Server(settings.token, settings.lease, {Service.CHANNEL: self._admit})
        self._waiting: deque[Receiving] = deque()
        self._opening = 0
        self._closed = False
        self._changed = Signal()

    def check_open(self) -> None:
        if self._closed:
            raise Closed("this listener is closed")

    async def _admit(self, control: Connection) -> None:
        await self._changed.until(lambda: len(self._waiting) + self._opening < _BACKLOG)
        self._opening += 1  # or senders that come at once would all find room
        recorder = new_recorder("receiver", self.settings.token)
        try:
            link = await Link.accept(control, self.server, self.settings, sending=False)
            end = await Receiving.open(
                link, self.server, self.settings, self._max_bytes, self._device, recorder
            )
        finally:
            self._opening -= 1
            self._changed.notify()
        recording.start(recorder)
        self._waiting.append(end)
        self._changed.notify()

    async def accept(self) -> Receiving:
        await self._changed.until(lambda: self._closed or self._waiting)
        self.check_open()
        self._changed.notify()
        return self._waiting.popleft()

    async def put_back(self, accepted: Receiving) -> None:
        if self._closed:
            return await close(accepted)
        self._waiting.appendleft(accepted)
        return self._changed.notify()

    async def aclose(self) -> None:
        self._closed = True
        self._changed.notify()
        await self.server.aclose()
        while self._waiting:
            await close(self._waiting.pop())
