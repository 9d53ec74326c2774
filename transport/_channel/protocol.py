"""A channel's messages and its credits, without I/O."""

from typing import Annotated, Any

import msgspec

from .._runtime import ProtocolError

MAX_TENSORS = 1 << 20
MAX_DIMS = 64
MAX_MESSAGE_BYTES = 64 << 30
WINDOW = 32 << 20
SLOTS = 64
GRACE = 0.5  # seconds that a cancellation leaves to bytes on the move, since cutting them ends the channel
LEAST_COST = 32 << 10  # bounds the number of messages in the window too
_Count = Annotated[int, msgspec.Meta(ge=0)]
Spec = tuple[str, str, Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_DIMS)]]  # name, dtype, shape


class Terms(msgspec.Struct):
    """The receiver's limits, and the first credit."""

    max_message_bytes: int
    inline_bytes: int
    limit: int


class Begin(msgspec.Struct, array_like=True, gc=False):
    """A message, on the lane. Its payload follows there if it is `inline`, and else on the backend."""

    slot: Annotated[int, msgspec.Meta(ge=0, lt=SLOTS)]
    specs: bytes  # empty if they are those that were last sent for this slot
    meta: bytes
    inline: bool = False
    checksum: int = 0


class Want(msgspec.Struct, tag=True):
    """The sender waits for `count` messages to be confirmed, and for the credit to send one more of this cost."""

    count: _Count
    cost: _Count


class Bye(msgspec.Struct, tag=True):
    """A clean end, from either side."""


class Ack(msgspec.Struct, tag=True):
    """How many messages have arrived whole, and the total cost that the sender may now reach."""

    count: int
    limit: int
    settled: int  # how many the receiver's owner has said that it is done with


terms = msgspec.msgpack.Decoder(Terms)
begins = msgspec.msgpack.Decoder(Begin)
specs: msgspec.msgpack.Decoder[list[Spec]] = msgspec.msgpack.Decoder(
    Annotated[list[Spec], msgspec.Meta(max_length=MAX_TENSORS)]
)
from_sender: msgspec.msgpack.Decoder[Want | Bye] = msgspec.msgpack.Decoder(Want | Bye)
from_receiver: msgspec.msgpack.Decoder[Ack | Bye] = msgspec.msgpack.Decoder(Ack | Bye)
metas: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder()


class Window:
    """The receiver's credits and acknowledgements.

    Messages that fit in the window are sent at once and wait in the receiver's memory. A larger one is
    granted only when `recv` waits for it, so that it goes straight to its destination.
    """

    def __init__(self) -> None:
        self.limit = WINDOW
        self.arrived = 0
        self.wanted = Want(0, 0)  # it travels beside the lane, so it may be early or late
        self._count = self._begun = self._consumed = 0
        self._told_count, self._told_limit = 0, WINDOW

    def begin(self, cost: int) -> None:
        self._count += 1
        self._begun += cost
        if self._begun > self.limit:
            raise ProtocolError("it sent a message that it had no credit for")

    def consume(self, cost: int) -> None:
        self._consumed += cost

    def grant(self, *, waiting: bool) -> bool:
        """Raise the limit as far as is due. True if the sender must now be told `arrived` and `limit`."""
        cost = self.wanted.cost if self.wanted.count == self._count else 0
        starved = waiting and self._begun == self._consumed
        self.limit = limit = max(self.limit, self._consumed + (cost if starved and cost > WINDOW else WINDOW))
        if (
            limit - self._told_limit >= WINDOW // 2
            or self._told_count < self.wanted.count <= self.arrived
            or self._told_limit < self._begun + cost <= limit
        ):
            self._told_count, self._told_limit = self.arrived, limit
            return True
        return False
