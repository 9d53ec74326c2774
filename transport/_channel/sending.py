"""A channel's sending end.

A message that fits the credit and the lane is written on the caller's thread. Whatever has to wait its turn,
or goes to the backend, is left to the I/O thread, so that it moves on while the caller's loop is blocked.
"""

import copy
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import anyio.lowlevel
import msgspec
import torch

from .._link import Link, wire
from .._runtime import (
    Closed,
    Lock,
    PeerLost,
    Ready,
    Signal,
    TransportError,
    deadline_of,
    in_thread,
    within,
)
from .._runtime.recorder import BaseRecorder
from ..backends import Payload
from . import lane, protocol
from .end import ChannelStatistics, End
from .forms import Bundle, Form

_TICK = 0.01  # seconds without movement on the lane after which the I/O thread steps in
_IDLE_TICKS = 10  # after so many, it stops looking until the next message
_encode = msgspec.msgpack.Encoder().encode


class Outgoing:
    """One message, checked and ready to be sent."""

    __slots__ = ("checksum", "cost", "form", "meta", "number", "ready", "tensors", "views")

    def __init__(self, form: Form, tensors: list[torch.Tensor], meta: bytes) -> None:
        self.form, self.tensors, self.meta, self.cost = form, tensors, meta, form.cost(meta)
        self.views: list[memoryview] | None = None  # set if the payload goes on the lane
        self.ready: Ready | None = None
        self.checksum = 0
        self.number = 0  # from 1, once there is no taking it back


def encode_meta(meta: Any) -> bytes:
    if meta is None:
        return b"\x80"
    try:
        encoded = _encode(meta)
        protocol.metas.decode(encoded)  # what cannot be read back must fail here, not end the channel
    except (TypeError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise TypeError(f"meta must be plain data that MessagePack can hold: {error}") from None
    return encoded


class Sending(End):
    """Writes messages in the order of their calls, as far as the receiver's credit goes."""

    def __init__(self, link: Link, recorder: BaseRecorder[Any], terms: protocol.Terms) -> None:
        super().__init__(link, recorder)
        self.sent = self.acknowledged = self.settled = 0
        self.peer_closed = False
        self.on_news: Callable[[], None] = lambda: None  # on the I/O thread, after each `Ack` and at the end
        self._terms = terms  # the limit in them rises with each `Ack`
        self._inline_bytes = min(terms.inline_bytes, lane.inline_bytes(link))
        self._unsent: list[lane.Bytes] = []  # what the lane has not taken yet of the last message
        self._moved = self._spent = self._asked = 0
        self._calls = 0  # that are under way. A new one must not overtake them
        self._watching = self._pushing = False
        self._turn, self._woken = Lock(), Signal()
        self._tasks.start(self._listen)
        self._tasks.start(self._watch)

    @classmethod
    async def open(cls, link: Link, recorder: BaseRecorder[Any]) -> "Sending":
        """Takes over the link, also if this fails."""
        try:
            return cls(link, recorder, await link.control.receive(protocol.terms))
        except BaseException:
            await link.aclose()
            raise

    def statistics(self) -> ChannelStatistics:
        return self._statistics("send", self.sent - self.acknowledged)

    def check_open(self) -> None:
        self.io.check_process()
        if self._closed:
            raise Closed("this sender is closed")

    def prepare(self, tensors: Mapping[str, Any], meta: bytes) -> Outgoing:
        """On the thread whose CUDA streams the message must follow."""
        bundle = Bundle(tensors)
        form, addresses = self._forms.find(bundle), bundle.addresses
        if form.nbytes > self._terms.max_message_bytes:
            raise ValueError(
                f"{form.nbytes} bytes are past the limit of {self._terms.max_message_bytes} that "
                f"{self.peer} has set; split the message or raise max_message_bytes= there"
            )
        form.check_frame(meta)
        message = Outgoing(form, list(bundle.tensors.values()), meta)
        if addresses is None and form.nbytes and not all(tensor.is_cpu for tensor in message.tensors):
            message.ready = Ready(message.tensors)
        elif lane.fits(form, self._inline_bytes):
            if addresses is None and form.nbytes:
                message.tensors = list(bundle.host_copy().values())
                addresses = [tensor.data_ptr() for tensor in message.tensors]
            message.views = lane.views_of(addresses, form.sizes) if addresses else []
            if self._pipe.fallible:
                message.checksum = lane.checksum(message.views)
        return message

    def start(self, message: Outgoing) -> bool:
        """True if the whole message has left. Otherwise `finish` must follow."""
        with self._lock:
            if self._offer(message) and not (self._unsent or self._broken):
                return True
            self._calls += 1
            return False

    async def finish(self, message: Outgoing, timeout: float | None) -> None:
        try:
            if message.number:
                await self._write_the_rest(message, deadline_of(timeout))
            else:
                with self.link.settings.attendance:
                    await self.io.call(
                        lambda: within(timeout, lambda: self.send_in_turn(message), self._late)
                    )
        except TimeoutError:
            if not message.number or message.views is None:
                raise
        finally:
            with self._lock:
                self._calls -= 1
                if message.number == self.sent and message.views and self._unsent:
                    # Go on from a copy, so that the tensors may change.
                    self._unsent = [memoryview(b"".join(self._unsent))]

    def offer(self, message: Outgoing) -> bool:
        """Send now, from any thread, or not at all. The tensors must stay as they are until it is acknowledged."""
        with self._lock:
            return self._offer(message)

    def _offer(self, message: Outgoing) -> bool:
        if self._calls or message.views is None or not self._has_room(message) or self.error or self._broken:
            return False
        self._commit(message)
        return True

    def _has_room(self, message: Outgoing) -> bool:
        return not self._unsent and self._spent + message.cost <= self._terms.limit

    def _late(self) -> str:
        return f"{self.peer} has not taken the message"

    def _commit(self, message: Outgoing) -> None:
        try:
            inline = message.views is not None
            begin = protocol.Begin(
                *self._forms.announce(message.form), message.meta, inline, message.checksum
            )
            self._spent += message.cost
            self.sent = message.number = self.sent + 1
            self._unsent = [wire.frame(begin), *(message.views or ())]
        except BaseException as error:
            self._break(error)
            raise
        self._push()
        if not self._watching:
            self._watching = True
            self.io.soon(self._woken.notify)

    def _push(self) -> int:
        if self._broken or not self._unsent:
            return 0
        try:
            lane.skip(self._unsent, moved := self._pipe.write(self._unsent))
            self._moved += moved
            return moved
        except BaseException as error:
            self._break(error)
            if not isinstance(error, OSError | TransportError):
                raise
            return 0

    def _break(self, error: BaseException) -> None:
        self._broken = True
        self.io.soon(self._give_up, self._lane_error(error))

    def _give_up(self, error: TransportError) -> None:
        if not self.error:
            self._fail_after(protocol.GRACE, error)

    async def _write_the_rest(self, message: Outgoing, deadline: float) -> None:
        """Write the rest of a message as the receiver makes room. At the deadline a copy takes its place."""
        while True:
            with self._lock:
                if self.sent > message.number or not (self._unsent or self._broken):
                    return
                self._check()
                if self._push():
                    continue
                if time.monotonic() >= deadline:
                    return
                fd = self._bell.listen(to_pipe=not self._broken)
            await self._bell.wait(fd, deadline)

    async def send_in_turn(self, message: Outgoing) -> None:
        """On the I/O thread."""
        async with self._turn:
            if message.ready:  # first: once the peer expects bytes, queued kernels would look like a stall
                await in_thread(message.ready.wait)
            await anyio.lowlevel.checkpoint_if_cancelled()
            if not self._has_room(message):
                self.urge(message.cost)
            await self._changed.until(lambda: self.error or (self._has_room(message) and not self._broken))
            with self._lock:
                self._check()
                self._commit(message)
            if message.views is not None:
                if self._unsent:
                    self.urge()
                    await self._changed.until(lambda: self.error or not self._unsent)
                if self._unsent:
                    self._check()
                return
            self.urge()
            if not message.form.nbytes:
                return
            try:
                await self.link.run(lambda: self.link.backend.send(Payload(message.tensors)), protocol.GRACE)
            except TransportError:
                await self._changed.until(lambda: self.error)
                if self.acknowledged < self.sent:  # or else the receiver took it and left at once
                    raise

    async def flush(self) -> None:
        """On the I/O thread."""
        target = self.sent
        self.urge()
        await self._changed.until(lambda: self.error or self.acknowledged >= target)
        if self.acknowledged < target:
            self._check()

    def _check(self) -> None:
        if self.error:
            raise copy.copy(self.error)

    def urge(self, cost: int = 0) -> None:
        """On the I/O thread: have both I/O threads move what has been sent, in case either caller is busy."""
        if self.error:
            return
        if (sent := self.sent) > max(self._asked, self.acknowledged) or cost:
            self._asked = sent
            self.link.control.post(protocol.Want(sent, cost))
        if self._unsent and not self._pushing:
            self._pushing = True
            self._tasks.start(self._push_the_rest)

    async def _push_the_rest(self) -> None:
        number = self.sent
        while self._unsent and self.sent == number and not self._broken:
            with self._lock:
                moved = self._push()
                self._bell.ring()
            await (anyio.lowlevel.checkpoint() if moved else self._wait_for_pipe(_TICK))
        self._pushing = False
        self._changed.notify()

    async def _watch(self) -> None:
        seen = idle = 0
        while True:
            await self._woken.wait(_TICK if self._watching else math.inf)
            with self._lock:
                idle, seen = idle + 1 if seen == self._moved else 0, self._moved
                self._watching = idle < _IDLE_TICKS or bool(self._unsent)
            if idle:
                self.urge()

    async def _listen(self) -> None:
        control = self.link.control
        try:
            while isinstance(ack := await control.receive(protocol.from_receiver), protocol.Ack):
                self.acknowledged, self._terms.limit, self.settled = ack.count, ack.limit, ack.settled
                self._changed.notify()
                self.on_news()
            error: TransportError = PeerLost(f"{self.peer} has closed its end")
            self.peer_closed = True
            control.fail(error)
        except TransportError as lost:
            error = lost
            self._note_loss(lost)
        with self._lock:
            self.error, self._broken = error, self._broken or bool(self._unsent)
            self._bell.ring()
        self._tasks.cancel()
        self._changed.notify()
        self.on_news()

    async def aclose(self, *, clean: bool) -> None:
        """Runs to its end, even if the caller is cancelled."""
        self._closed = True
        if clean:
            self.link.control.post(protocol.Bye())
        with anyio.CancelScope(shield=True):
            await self.link.control.aclose()
            await self._tasks.join()
        with self._lock:
            self._bell.close()
        await self.link.aclose()
