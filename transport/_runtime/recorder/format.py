"""A dump: JSON lines. A header, the events from the newest to the oldest, and a checksum of all that.

So a dump that is cut off has lost only the oldest events.
"""

from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

import msgspec
import xxhash

FORMAT = 1
SUFFIX = ".trace.jsonl"
MAX_BYTES = 2 << 20
OPEN, DONE, FAILED, TIMEOUT, CANCELLED = "open", "done", "failed", "timeout", "cancelled"

Time = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    """An operation, or without a duration something that was heard. Times are on the process's monotonic clock."""

    seq: Count
    kind: str
    state: str
    start: Time
    end: Time | None = None
    peer: str | None = None
    backend: str | None = None
    tensors: Count = 0
    tensor: str | None = None
    bytes: Count = 0  # that were moved
    size: Count = 0  # of the weights that those stand for, with the batch that is on its way
    names: tuple[str, ...] = ()
    error: str | None = None  # the name of its class
    detail: str = ""
    repeats: Count = 0  # further failures or small messages of this kind; the last ended at `end`

    @property
    def subject(self) -> object:
        """Failures in a row count as repeats if this is equal."""
        return self.peer

    def fail(self, error: BaseException) -> None:
        """For a subclass, to fill its own fields from the error's."""


class Owner(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whose recorder it is. Like `Event`, it may be subclassed to add fields."""

    id: str
    label: str


O = TypeVar("O", bound=Owner)  # noqa: E741
E = TypeVar("E", bound=Event)


class Header(msgspec.Struct, Generic[O], frozen=True):
    """The first line of a dump."""

    format: int
    owner: O
    host: str
    pid: int
    now: Time
    wall: Time  # the same moment, in seconds since 1970
    interval: Time  # within which the next dump is due, unless this is the last
    closed: bool


class _Version(msgspec.Struct):
    format: int


class _Trailer(msgspec.Struct, forbid_unknown_fields=True):
    xxh3: str


@dataclass(frozen=True)
class Dump(Generic[O, E]):
    """One flight recorder's file, read back."""

    header: Header[O]
    events: list[E]  # oldest first
    whole: bool = True


def encode(header: Header[O], events: list[E]) -> bytes:
    """`events` come newest first. The oldest are left out if the dump would be too large."""
    body = msgspec.json.Encoder().encode_lines([header, *events])
    if len(body) > MAX_BYTES - 64:
        body = body[: body.rindex(b"\n", 0, MAX_BYTES - 64) + 1]
    return body + msgspec.json.encode(_Trailer(xxhash.xxh3_64_hexdigest(body))) + b"\n"


def decode(data: bytes, owner: type[O], event: type[E]) -> Dump[O, E]:
    """Raises ValueError for anything but a whole dump, or the beginning of one."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than any dump, which has at most {MAX_BYTES} bytes")
    *lines, _ = data.split(b"\n")  # a line without its end was cut
    if not lines:
        raise ValueError("it is empty, or cut off within its first line")
    try:
        if (found := msgspec.json.decode(lines[0], type=_Version).format) != FORMAT:
            raise ValueError(
                f"it has format {found}, and this release reads format {FORMAT}; "
                "use the rl-bridge release that wrote it"
            )
        header = msgspec.json.decode(lines[0], type=Header[owner])  # type: ignore[valid-type]
        if whole := lines[-1].startswith(b'{"xxh3"'):
            trailer = msgspec.json.decode(lines.pop(), type=_Trailer)
            if trailer.xxh3 != xxhash.xxh3_64_hexdigest(b"\n".join([*lines, b""])):
                raise ValueError("it is damaged: its checksum does not match")
        events = list(map(msgspec.json.Decoder(event).decode, reversed(lines[1:])))
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise ValueError(f"it is damaged, or not a dump: {error}") from None
    return Dump(header, events, whole)
