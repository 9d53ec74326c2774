"""A channel's messages and its credits, without I/O."""

import math
from typing import Annotated, Any

import msgspec

from .._runtime import DTYPES, ProtocolError

MAX_TENSORS = 1 << 20
MAX_DIMS = 64
MAX_MESSAGE_BYTES = 64 << 30
WINDOW = 32 << 20
GRACE = 0.5  # seconds that a cancellation leaves to bytes on the move, since cutting them ends the channel
_LEAST_COST = 32 << 10  # bounds the number of messages in the window too
_Count = Annotated[int, msgspec.Meta(ge=0)]
Spec = tuple[str, str, Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_DIMS)]]  # name, dtype, shape


class Terms(msgspec.Struct):
    """The receiver's first message."""

    max_message_bytes: int
    limit: int


class Want(msgspec.Struct, tag=True):
    """The sender's next message needs more credit than it has. It commits to nothing."""

    cost: _Count


class Begin(msgspec.Struct, tag=True):
    """A message, whose payload follows on the backend."""

    specs: Annotated[list[Spec], msgspec.Meta(max_length=MAX_TENSORS)]
    meta: bytes


class Bye(msgspec.Struct, tag=True):
    """A clean end, from either side."""


class Ack(msgspec.Struct, tag=True):
    """How many messages have arrived whole, and the total cost that the sender may now reach."""

    count: int
    limit: int


terms = msgspec.msgpack.Decoder(Terms)
from_sender: msgspec.msgpack.Decoder[Want | Begin | Bye] = msgspec.msgpack.Decoder(Want | Begin | Bye)
from_receiver: msgspec.msgpack.Decoder[Ack | Bye] = msgspec.msgpack.Decoder(Ack | Bye)
metas: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder()


def size(begin: Begin) -> int:
    """The bytes in a peer's message, checked before anything is allocated for them."""
    try:
        nbytes = sum([math.prod(shape) * DTYPES[dtype].itemsize for _, dtype, shape in begin.specs])
    except KeyError as error:
        raise ProtocolError(f"it sent the dtype {error}, which this version of torch lacks") from None
    if len({spec[0] for spec in begin.specs}) != len(begin.specs):
        raise ProtocolError("it sent two tensors of one name")
    return nbytes


def cost(begin: Begin, nbytes: int) -> int:
    names = sum([len(spec[0]) for spec in begin.specs])
    return max(_LEAST_COST, nbytes + len(begin.meta) + names + 256 * len(begin.specs))


class Window:
    """The receiver's credits.

    Messages that fit in the window are sent at once and wait in the receiver's memory. A larger one is
    granted only when `recv` waits for it, so that it goes straight to its destination.
    """

    def __init__(self) -> None:
        self.limit = WINDOW
        self._begun = 0
        self._consumed = 0
        self._wanted = 0

    def want(self, cost: int) -> None:
        self._wanted = cost

    def begin(self, cost: int) -> None:
        self._begun += cost
        self._wanted = 0
        if self._begun > self.limit:
            raise ProtocolError("it sent a message that it had no credit for")

    def consume(self, cost: int) -> None:
        self._consumed += cost

    def grant(self, *, waiting: bool) -> bool:
        """Raise the limit as far as is due. True if a sender that is held up must hear of it."""
        before = self.limit
        starved = waiting and self._begun == self._consumed
        self.limit = max(before, self._consumed + max(WINDOW, self._wanted if starved else 0))
        return before < self._begun + self._wanted <= self.limit and self._wanted > 0
