"""The sending end of a channel."""

import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import anyio
import anyio.lowlevel
import msgspec
import torch

from .._link import LEASE, Link, Settings, check_seconds, check_timeout, parse, wire
from .._runtime import (
    DTYPE_NAMES,
    Closed,
    IoThread,
    Lock,
    NobodyListens,
    PeerLost,
    Ready,
    Signal,
    Tasks,
    TransportError,
    as_tensor,
    in_thread,
    recording,
    within,
)
from ..backends import Payload
from . import protocol
from .statistics import ChannelStatistics, new_recorder, note_loss, statistics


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
    parse(address)
    check_seconds("linger", linger)
    check_timeout(timeout)
    settings = Settings.checked(backend, token, lease, device)
    engine = IoThread.acquire()
    end = _Sending(settings)
    cause: BaseException | None = None
    try:
        with settings.attendance:
            await engine.call(
                lambda: within(timeout, lambda: end.open(address, timeout), lambda: end.waiting)
            )
        sender = Sender(engine, end)
        yield sender
        await sender.flush(timeout=linger)
        end.clean = True
    except BaseException as error:
        cause = error
        raise
    finally:
        try:
            await engine.call(lambda: end.aclose(cause), shield=True)
        finally:
            cause = None  # its traceback leads back here
            engine.release()


class Sender:
    """Made by `connect`."""

    def __init__(self, engine: IoThread, end: "_Sending") -> None:
        self._engine, self._end = engine, end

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
        end = self._end
        end.check_open()
        check_timeout(timeout)
        if not isinstance(tensors, Mapping):
            raise TypeError(f"send takes a mapping from name to tensor, not {type(tensors).__name__}")
        values = [as_tensor(name, value) for name, value in tensors.items()]
        specs = [
            (name, DTYPE_NAMES[t.dtype], tuple(t.shape)) for name, t in zip(tensors, values, strict=True)
        ]
        for name, _, shape in specs:
            if len(shape) > protocol.MAX_DIMS:
                raise ValueError(f"{name!r} has {len(shape)} dimensions; the limit is {protocol.MAX_DIMS}")
        begin = protocol.Begin(specs, _encode_meta(meta))
        nbytes = sum([tensor.nbytes for tensor in values])
        end.check_size(len(values), nbytes)
        frame, cost = wire.frame(begin), protocol.cost(begin, nbytes)
        ready = None if all(tensor.is_cpu for tensor in values) else Ready(values)

        async def send() -> None:
            await end.send(frame, cost, values if nbytes else [], ready)

        peer = end.link.control.peer
        recorded = end.recorder.operation("send", peer=peer, backend=self.backend, tensors=len(values))
        with recorded as event, end.settings.attendance:
            await self._engine.call(
                lambda: within(timeout, send, lambda: f"{peer} has not taken the message")
            )
            event.bytes = nbytes

    async def flush(self, *, timeout: float | None = None) -> None:
        """Return when every message sent so far is in the receiving process."""
        end = self._end
        end.check_open()
        check_timeout(timeout)
        with end.recorder.operation("flush", peer=end.link.control.peer), end.settings.attendance:
            await self._engine.call(
                lambda: within(timeout, end.flush, lambda: f"{end.link.control.peer} still lacks messages")
            )


def _encode_meta(meta: Any) -> bytes:
    try:
        encoded = msgspec.msgpack.encode({} if meta is None else meta)
        protocol.metas.decode(encoded)  # what cannot be read back must fail here, not end the channel
    except (TypeError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise TypeError(f"meta must be plain data that MessagePack can hold: {error}") from None
    return encoded


class _Sending:
    """The sender's state, on the engine."""

    link: Link

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.recorder = new_recorder("sender", settings.token)
        self.clean = False
        self.waiting = ""
        self._closed = False
        self.sent = self.acknowledged = self._spent = 0
        self._error: TransportError | None = None
        self._turn = Lock()
        self._changed = Signal()
        self._tasks = Tasks()

    async def open(self, address: str, timeout: float | None) -> None:
        peer = f"the receiver at {address}"
        self.waiting = f"cannot reach {peer}"
        give_up = time.monotonic() + self.settings.lease
        while not hasattr(self, "link"):
            try:
                self.link = await Link.dial(address, wire.Service.CHANNEL, self.settings, peer, sending=True)
            except NobodyListens as error:
                if timeout is None and time.monotonic() > give_up:
                    raise PeerLost(*error.args) from None
                self.waiting = str(error)
                await anyio.sleep(0.05)
        self._terms = await self.link.control.receive(protocol.terms)
        self._limit = self._terms.limit
        self._tasks.start(self._listen)
        recording.start(self.recorder)

    def check_open(self) -> None:
        if self._closed:
            raise Closed("this sender is closed")

    def check_size(self, count: int, nbytes: int) -> None:
        if count > protocol.MAX_TENSORS:
            raise ValueError(f"{count} tensors are past the limit of {protocol.MAX_TENSORS} in one message")
        if nbytes > self._terms.max_message_bytes:
            raise ValueError(
                f"{nbytes} bytes are past the limit of {self._terms.max_message_bytes} that "
                f"{self.link.control.peer} has set; split the message or raise max_message_bytes= there"
            )

    async def send(
        self, frame: bytearray, cost: int, tensors: list[torch.Tensor], ready: Ready | None
    ) -> None:
        async with self._turn:
            if ready:  # first: once the peer expects bytes, a long queue of kernels would look like a stall
                await in_thread(ready.wait)
                await anyio.lowlevel.checkpoint_if_cancelled()
            if self._spent + cost > self._limit:
                self.link.control.post(protocol.Want(cost))
            await self._changed.until(lambda: self._error or self._spent + cost <= self._limit)
            self._check()
            self._spent += cost
            self.sent += 1
            self.link.control.post_frame(frame)
            try:
                if tensors:
                    await self.link.run(lambda: self.link.backend.send(Payload(tensors)), protocol.GRACE)
            except TransportError:
                await self._tasks.join()
                if self.acknowledged < self.sent:  # or else the receiver took it and left at once
                    raise

    async def flush(self) -> None:
        target = self.sent
        await self._changed.until(lambda: self._error or self.acknowledged >= target)
        if self.acknowledged < target:
            self._check()

    def _check(self) -> None:
        if self._error:
            raise type(self._error)(*self._error.args)

    async def _listen(self) -> None:
        control = self.link.control
        try:
            while isinstance(ack := await control.receive(protocol.from_receiver), protocol.Ack):
                self.acknowledged, self._limit = ack.count, ack.limit
                self._changed.notify()
            self._error = PeerLost(f"{control.peer} has closed its end")
            control.fail(self._error)
        except TransportError as error:
            self._error = error
            note_loss(self.recorder, control.peer, error)
        self._changed.notify()

    async def aclose(self, cause: BaseException | None) -> None:
        self._closed = True
        if hasattr(self, "link"):
            if self.clean:
                self.link.control.post(protocol.Bye())
            await self.link.aclose()
        await self._tasks.join()
        await recording.stop(self.recorder, cause)
