"""The sending end of a channel."""

import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import anyio
import torch

from .._link import LEASE, Link, Service, Settings, check_seconds, check_timeout, parse
from .._runtime import IoThread, NobodyListens, PeerLost, recording, within
from .callers import Awaiting, Caller
from .sending import Sending, encode_meta
from .statistics import ChannelStatistics, new_recorder, statistics


@contextlib.asynccontextmanager
async def connect(
    address: str,
    *,
    backend: str | Sequence[str] = "auto",
    token: str | bytes | None = None,
    lease: float = LEASE,
    linger: float = 30.0,
    timeout: float | None = None,
    device: torch.device | str | None = None,
) -> AsyncIterator["Sender"]:
    """Open a channel to a listener, waiting for it to appear for `timeout` seconds, or else one lease.

    Leaving the block cleanly flushes, for up to `linger` seconds.
    """
    settings = Settings.checked(backend, token, lease, device)
    async with connected(address, settings, linger, timeout, Awaiting()) as sender:
        yield sender


@contextlib.asynccontextmanager
async def connected(
    address: str, settings: Settings, linger: float, timeout: float | None, caller: Caller
) -> AsyncIterator["Sender"]:
    parse(address)
    check_seconds("linger", linger)
    check_timeout(timeout)
    io, opening = IoThread.acquire(), _Opening(address, settings, patient=timeout is not None)
    cause: BaseException | None = None
    try:
        with settings.attendance:
            end = await caller.call(io, lambda: within(timeout, opening.open, lambda: opening.waiting))
        sender = Sender(io, end, settings, caller)
        yield sender
        if not io.inherited:
            await sender.flush(timeout=linger)
    except BaseException as error:
        cause = error
        raise
    finally:
        try:
            await caller.call(io, lambda: opening.aclose(cause), shield=True)
        finally:
            cause = None  # its traceback leads back here
            io.release()


class Sender:
    """Made by `connect`."""

    def __init__(self, io: IoThread, end: Sending, settings: Settings, caller: Caller) -> None:
        self._io, self._end, self._settings, self._caller = io, end, settings, caller

    @property
    def backend(self) -> str:
        """The name of the backend that moves the bytes."""
        return self._end.link.name

    def statistics(self) -> ChannelStatistics:
        """Also after the channel has closed."""
        end = self._end
        return statistics(end.link, end.recorder, "send", end.sent - end.acknowledged)

    async def send(
        self, tensors: Mapping[str, Any], meta: Any = None, *, timeout: float | None = None
    ) -> None:
        """Send tensors, and `meta` as MessagePack. Returns when the tensors may be changed again."""
        end, caller = self._end, self._caller
        self._io.check_process()
        end.check_open()
        check_timeout(timeout)
        if type(tensors) is not dict and not isinstance(tensors, Mapping):
            raise TypeError(f"send takes a mapping from name to tensor, not {type(tensors).__name__}")
        message = end.prepare(tensors, encode_meta(meta))
        await caller.start()
        started = time.monotonic()
        if end.start(message):
            end.recorder.tally("send", started, message.form.nbytes, end.peer)
        else:
            with end.recorder.operation(
                "send", peer=end.peer, backend=self.backend, tensors=len(tensors)
            ) as event:
                await end.finish(message, timeout, caller)
                event.bytes = message.form.nbytes
        await caller.share(message.cost)  # last, or the message of a later call could overtake this one

    async def flush(self, *, timeout: float | None = None) -> None:
        """Return when every message sent so far is in the receiving process."""
        end = self._end
        end.check_open()
        check_timeout(timeout)
        with end.recorder.operation("flush", peer=end.peer), self._settings.attendance:
            await self._caller.call(
                self._io, lambda: within(timeout, end.flush, lambda: f"{end.peer} still lacks messages")
            )


class _Opening:
    """What `connect` has made so far, on the I/O thread."""

    def __init__(self, address: str, settings: Settings, *, patient: bool) -> None:
        self._address, self._settings, self._patient = address, settings, patient
        self._peer = f"the receiver at {address}"
        self.waiting = f"cannot reach {self._peer}"
        self._recorder = new_recorder("sender", settings.token)
        self._link: Link | None = None
        self._end: Sending | None = None

    async def open(self) -> Sending:
        address, settings = self._address, self._settings
        give_up = time.monotonic() + settings.lease
        while self._link is None:
            try:
                self._link = await Link.dial(address, Service.CHANNEL, settings, self._peer, sending=True)
            except NobodyListens as error:
                if not self._patient and time.monotonic() > give_up:
                    raise PeerLost(*error.args) from None
                self.waiting = str(error)
                await anyio.sleep(0.05)
        self._end = await Sending.open(self._link, address, settings, self._recorder)
        recording.start(self._recorder)
        return self._end

    async def aclose(self, cause: BaseException | None) -> None:
        if self._end:
            await self._end.aclose(clean=cause is None)
        elif self._link:
            await self._link.aclose()
        await recording.stop(self._recorder, cause)
