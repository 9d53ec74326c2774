"""The messages between a reader and a holder. The reader asks, and waits for each answer."""

from typing import Annotated

import msgspec

from .._agreement import Failure
from .._layout import Piece
from .._membership import Stamp

_Count = Annotated[int, msgspec.Meta(ge=0)]
Spans = list[tuple[_Count, _Count]]  # (start, stop), sorted
MOST_GRAIN = 32 << 20


class Hello(msgspec.Struct, tag=True):
    """A reader's first message."""

    member: str


class Describe(msgspec.Struct, tag=True):
    """Asks for the layout with this digest."""

    digest: bytes


class Description(msgspec.Struct, tag=True):
    """A holder's layout, encoded."""

    layout: bytes


class Read(msgspec.Struct, tag=True, omit_defaults=True):
    """Asks for pieces of one version."""

    stamp: Stamp
    digest: bytes
    pieces: list[Piece] | None = None  # None for the same ones as last time
    only: Spans | None = None  # of indices into them; none at all just reserves the version
    strict: bool = False
    mappable: bool = False
    base: Stamp | None = None  # a version of these pieces that the reader has, for deltas
    window: _Count = 0  # the most bytes in a batch, for a reader without staging
    on_gpu: bool = False  # its staging is
    busy: bool = False  # its threads have to wait for the GIL
    intake: bytes | None = None  # read this intake of the holder, which is then a relay
    chain: int | None = None  # allows a referral; names the chain that has just failed this reader, or -1
    offer: bytes | None = None  # the reader's own intake, to which later readers may be referred


class ReadRefusal(msgspec.Struct, tag=True):
    """Why a holder does not serve a read."""

    failure: Failure


class Mapped(msgspec.Struct, tag=True):
    """Read the snapshot in place. It stays as it is until `Release`, and forever if that never comes."""

    buffer: int
    handle: bytes | None  # None if this link has had it
    buffers: list[int]  # all that still exist


class Leg(msgspec.Struct, array_like=True):
    """A relay, and the pieces that it can supply."""

    member: str
    intake: bytes
    only: Spans | None  # None for all


class Referral(msgspec.Struct, tag=True):
    """Others are getting these pieces already: read them there, and ask again for the rest."""

    chain: int
    legs: list[Leg]


class Patch(msgspec.Struct, frozen=True, array_like=True):
    """A batch as a delta: the `dense` spans of the route's bytes follow, and then `length` bytes for the rest."""

    dense: Spans
    length: _Count
    checksum: int  # of the whole batch afterwards, by the publisher
    parallel: bool  # the kind of checksum


class Batch(msgspec.Struct, tag=True, omit_defaults=True):
    """The next `count` pieces follow on the backend, end to end."""

    count: _Count
    grain: Annotated[int, msgspec.Meta(ge=0, le=MOST_GRAIN, multiple_of=16)] = 0
    patch: Patch | None = None


class Received(msgspec.Struct, tag=True):
    """The reader has the last batch."""


class Release(msgspec.Struct, tag=True):
    """The reader is done with what it read. With `confirm`, `Good` says that it was there all along."""

    confirm: bool = False


class Good(msgspec.Struct, tag=True):
    """Confirms that a mapped snapshot held its version throughout the read."""


Request = Hello | Describe | Read | Received | Release
Answer = Description | ReadRefusal | Mapped | Referral | Batch | Good
requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
answers: msgspec.msgpack.Decoder[Answer] = msgspec.msgpack.Decoder(Answer)


class Refused(Exception):
    """A holder's refusal, as an error."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure
