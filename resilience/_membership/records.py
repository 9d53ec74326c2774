"""What the membership store holds. docs/protocol.md describes the stored format."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from transport import ProtocolError
from transport._runtime import msgpack

from .departures import Reason
from .store import QUIET

T = TypeVar("T")
FORMAT = 1

# Keys. A team is the trainer's ranks, or the ranks of one generator group.
MEMBER, VIEW, PROGRESS, STEP, MEETING = "member/", "view/", "progress/", f"{QUIET}step/", "meeting/"
BARRED = "barred/"  # with an excluded member's id. The value is the reason, as text
HEAD, HOLDERS, SUMMARY = "head", "holders", "summary"
TRAINER = ""  # the trainer's team; a group's name is never empty
TRAINING = "\0ntp"  # with a number after it, the team of a replica; a group's name is printable


class Stamp(msgspec.Struct, frozen=True, order=True, array_like=True, gc=False):
    """A version within its run. Later runs have higher numbers."""

    run: int
    version: int


class Holding(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A member can serve this version, in the layout with this digest."""

    member: str
    stamp: Stamp
    digest: bytes
    manifest: bytes = b""  # the digest of the version's manifest, which every holder can describe


class Standing(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a training rank had when it last stopped to regroup. Its stamps are of a round and a step count."""

    setup: bytes  # a digest of the arguments that all ranks must share
    round: int = 0
    meeting: bytes = b""  # a digest of the seating and the state that it expects to go on with
    started: bool = False  # it knows that training has begun
    applied: Stamp | None = None
    loss: float | None = 0.0  # of that step; None for NaN, with which a record would differ from itself
    held: tuple[tuple[int, int], ...] = ()  # each degree and rank whose shards it has, as of that step
    pending: Stamp | None = None  # a step whose gradients it has in full, and has not applied
    ready: int = 0  # once it has its shards for this round, the number of ranks that it waits for


def is_group(team: str) -> bool:
    """Whether it is a team of generators."""
    return team != TRAINER and not team.startswith(TRAINING)


def team_name(team: str) -> str | None:
    """The name that users see, which is None for the trainer."""
    return f"replica {team.removeprefix(TRAINING)}" if team.startswith(TRAINING) else team or None


class MemberRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One publisher, subscriber or training rank. The record ends with its lease."""

    id: str
    team: str
    rank: int | None  # as it was entered with; None for a spare
    world_size: int
    lease: float = 0.0
    address: str = ""
    host: str = ""  # equal for members that share a loopback interface
    domain: str | None = None
    min_world_size: int | None = None  # set if its group is elastic
    reconfigured: int = 0
    settling: bool = False  # it is just back from an outage of the store, so others may be on their way
    leaving: bool = False
    handover: Holding | None = None
    standing: Standing | None = None
    gone: str | None = None  # why it is no longer a member, in words
    returns: int = 0  # how often it has joined again after it was dropped for silence
    cause: str | None = None  # this and the next go with `gone`, as in `Reason`
    left_on: str | None = None

    @property
    def reason(self) -> Reason:
        """Of a member that is gone."""
        return Reason(self.cause, self.gone or "", self.left_on)

    def departed(self, reason: Reason) -> "MemberRecord":
        return replace(self, gone=reason.text, cause=reason.cause, left_on=reason.left_on)

    @property
    def label(self) -> str:
        role = "a spare" if self.rank is None else f"rank {self.rank}"
        if self.team.startswith(TRAINING):
            return f"{role} of {team_name(self.team)}"
        return f"trainer {role}" if self.team == TRAINER else f"{role} of group {self.team!r}"


class View(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """One epoch of a team: who sits in each of the seats that it was started with."""

    id: str
    origin: str  # the time and id of the view that its epochs count from; later ones sort higher
    epoch: int
    seats: tuple[str | None, ...]
    active: bool
    reason: str
    # The rest is for the trainer. Snapshots make up a version only within one term.
    run: int = 0
    term: int = 0
    reconfigured: tuple[int, ...] = ()
    veterans: tuple[str, ...] = ()  # members that are left over from an earlier run
    spoiled: bool = False  # a member is gone that the run cannot do without
    whole: tuple[tuple[str, int], ...] = ()  # while it lacks ranks: the last full set, with `reconfigured`

    @functools.cached_property
    def members(self) -> tuple[str, ...]:
        """In the order of their ranks. The first one leads."""
        return tuple(seat for seat in self.seats if seat)


class Head(msgspec.Struct, frozen=True, omit_defaults=True):
    """The newest version that every trainer rank has published."""

    stamp: Stamp
    holdings: tuple[Holding, ...] = ()  # stored apart, as `Holders`, since those seldom change
    closing: bool = False
    finished: bool = False
    comparing: bool = False  # a later version is complete once its replicas have been compared


class Holders(msgspec.Struct, frozen=True):
    """The trainer ranks that hold the newest version."""

    ranks: tuple[tuple[str, bytes], ...]  # each trainer rank's id, and its layout's digest
    manifest: bytes = b""


class Setback(msgspec.Struct, frozen=True, array_like=True):
    """Why a group has not taken a version."""

    stamp: Stamp
    reason: str
    rank: int | None = None  # on which it failed
    kind: str | None = None  # "fetch", "apply" or a `LayoutError.kind`


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a group is, by its leader's account."""

    view: str
    applied: Stamp | None = None
    staged: Stamp | None = None
    setback: Setback | None = None
    holdings: tuple[Holding, ...] = ()

    def at(self, applied: Stamp | None) -> "Progress":
        """The same group once it has applied a later version, if nothing else has happened."""
        if applied is None or applied == self.applied:
            return self
        holdings = tuple([Holding(h.member, applied, h.digest, h.manifest) for h in self.holdings])
        return replace(self, applied=applied, holdings=holdings)


class ProgressStep(msgspec.Struct, frozen=True, order=True):
    """A group has got further than its stored progress says, and is otherwise the same."""

    base: int  # the revision of that record
    applied: Stamp


class Summary(msgspec.Struct, frozen=True, omit_defaults=True):
    """What each group has applied, steps included. It says nothing of progress stored after `revision`."""

    revision: int
    usual: Stamp
    others: dict[str, Stamp] = {}


def encode(record: msgspec.Struct) -> bytes:
    return bytes([FORMAT]) + msgspec.msgpack.encode(record)


_decoder: Callable[[Any], Any] = functools.cache(msgspec.msgpack.Decoder)


def decode(key: str, value: bytes, kind: type[T]) -> T:
    if value[:1] != bytes([FORMAT]):
        raise ProtocolError(
            f"the membership record {key!r} has format {int.from_bytes(value[:1])}, and this process reads "
            f"format {FORMAT}; install the same rl-bridge release everywhere, or use another job name"
        )
    decoder: msgspec.msgpack.Decoder[T] = _decoder(kind)
    try:
        return msgpack.decode(decoder, value[1:])
    except ValueError as error:
        raise ProtocolError(f"the membership record {key!r} is malformed: {error}") from None
