"""The sending end of a channel."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import anyio
import torch

from .._link import LEASE, Link, Service, Settings, check_seconds, check_timeout, parse
from .._runtime import IoThread, NobodyListens, PeerLost, check_cancelled, recording, share_loop, within
from .end import ChannelStatistics, new_recorder
from .sending import Sending, encode_meta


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
    parse(address)
    check_seconds("linger", linger)
    check_timeout(timeout)
    with IoThread.acquire() as io:
        with settings.attendance:
            end = await io.call(
                lambda: _open(address, settings, timeout), undo=lambda end: _close(end, InterruptedError())
            )
        try:
            yield (sender := Sender(end))
            if not io.inherited:
                await sender.flush(timeout=linger)
        except BaseException as error:
            await io.call(functools.partial(_close, end, error), shield=True)
            raise
        await io.call(lambda: _close(end, None), shield=True)


async def _open(address: str, settings: Settings, timeout: float | None) -> Sending:
    peer = f"the receiver at {address}"
    obstacle, give_up = f"cannot reach {peer}", time.monotonic() + settings.lease
    with anyio.move_on_after(timeout):
        while True:
            try:
                link = await Link.dial(address, Service.CHANNEL, settings, peer, sending=True)
                break
            except NobodyListens as error:
                if timeout is None and time.monotonic() > give_up:
                    raise PeerLost(*error.args) from None
                obstacle = str(error)
                await anyio.sleep(0.05)
        end = await Sending.open(link, new_recorder("sender", settings.token))
        recording.start(end.recorder)
        return end
    raise TimeoutError(f"{obstacle} (timeout={timeout:g} s)")


async def _close(end: Sending, cause: BaseException | None) -> None:
    await end.aclose(clean=cause is None)
    await recording.stop(end.recorder, cause)


class Sender:
    """Made by `connect`."""

    def __init__(self, end: Sending) -> None:
        self._end = end

    @property
    def backend(self) -> str:
        """The name of the backend that moves the bytes."""
        return self._end.link.name

    def statistics(self) -> ChannelStatistics:
        """Also after the channel has closed."""
        return self._end.statistics()

    async def send(
        self, tensors: Mapping[str, Any], meta: Any = None, *, timeout: float | None = None
    ) -> None:
        """Send tensors, and `meta` as MessagePack. Returns when the tensors may be changed again."""
        end = self._end
        end.check_open()
        check_timeout(timeout)
        if type(tensors) is not dict and not isinstance(tensors, Mapping):
            raise TypeError(f"send takes a mapping from name to tensor, not {type(tensors).__name__}")
        message = end.prepare(tensors, encode_meta(meta))
        await check_cancelled()
        started = time.monotonic()
        if end.start(message):
            end.recorder.tally("send", started, message.form.nbytes, end.peer)
        else:
            with end.recorder.operation("send", peer=end.peer, backend=self.backend) as event:
                event.tensors = len(tensors)
                await end.finish(message, timeout)
                event.bytes = message.form.nbytes
        await share_loop(message.cost)  # last, or the message of a later call could overtake this one

    async def flush(self, *, timeout: float | None = None) -> None:
        """Return when every message sent so far is in the receiving process."""
        end = self._end
        end.check_open()
        check_timeout(timeout)
        with end.recorder.operation("flush", peer=end.peer), end.link.settings.attendance:
            await end.io.call(lambda: within(timeout, end.flush, lambda: f"{end.peer} still lacks messages"))
