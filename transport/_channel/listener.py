"""Accepting channels."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Sequence

import torch

from .._link import LEASE, Connection, Link, Server, Service, Settings, check_timeout
from .._runtime import Closed, IoThread, Signal, recording, within
from . import protocol
from .end import new_recorder
from .receiver import Receiver, close
from .receiving import Receiving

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
    if type(max_message_bytes) is not int or not 0 <= max_message_bytes < 1 << 63:
        raise ValueError(f"max_message_bytes must be a whole number of bytes, not {max_message_bytes!r}")
    with IoThread.acquire() as io:
        listener = Listener(io, settings, max_message_bytes, None if device is None else settings.device)
        try:
            await io.call(lambda: listener._server.open(address))
            yield listener
        finally:
            await io.call(listener._close, shield=True)


class Listener:
    """Made by `listen`."""

    def __init__(self, io: IoThread, settings: Settings, max_bytes: int, device: torch.device | None) -> None:
        self._io, self._settings, self._max_bytes, self._device = io, settings, max_bytes, device
        self._server = Server(settings.token, settings.lease, {Service.CHANNEL: self._admit})
        self._waiting: deque[Receiving] = deque()
        self._opening = 0
        self._closed = False
        self._changed = Signal()

    @property
    def address(self) -> str:
        """What to pass to `connect`."""
        return self._server.address

    async def accept(self, *, timeout: float | None = None) -> Receiver:
        """The receiver of the next sender. Peers that fail the handshake are logged and never show up here."""
        self._io.check_process()
        self._check_open()
        check_timeout(timeout)
        # For the receiver, and now: another task may close the listener meanwhile.
        io = IoThread.acquire()
        try:
            with self._settings.attendance:
                end = await io.call(
                    lambda: within(timeout, self._take, lambda: f"no sender has connected to {self.address}"),
                    undo=self._put_back,
                )
        except BaseException:
            io.release()
            raise
        return Receiver(end)

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("this listener is closed")

    # The rest runs on the I/O thread.

    async def _admit(self, control: Connection) -> None:
        await self._changed.until(lambda: len(self._waiting) + self._opening < _BACKLOG)
        self._opening += 1  # or senders that come at once would all find room
        recorder = new_recorder("receiver", self._settings.token)
        try:
            link = await Link.accept(control, self._server, self._settings, sending=False)
            end = await Receiving.open(link, recorder, self._max_bytes, self._device)
        finally:
            self._opening -= 1
            self._changed.notify()
        self._server.disown(control)
        recording.start(recorder)
        self._waiting.append(end)
        self._changed.notify()

    async def _take(self) -> Receiving:
        await self._changed.until(lambda: self._closed or self._waiting)
        self._check_open()
        self._changed.notify()
        return self._waiting.popleft()

    async def _put_back(self, accepted: Receiving) -> None:
        if self._closed:
            return await close(accepted)
        self._waiting.appendleft(accepted)
        return self._changed.notify()

    async def _close(self) -> None:
        self._closed = True
        self._changed.notify()
        await self._server.aclose()
        while self._waiting:
            await close(self._waiting.pop())
