"""What a trainer rank has posted for the others, and, on the first rank, who offers what."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec
import torch

from resilience import Box
from resilience._agreement import Tally
from resilience._layout import Piece, scale_box
from resilience._membership import JobService, Membership
from transport._channel import Sending
from transport._link import Connection
from transport._runtime import bits

from .channels import PartChannels, send
from .recipe import PEAKS

Posts = dict[str, list[tuple[Box, torch.Tensor]]]  # by key: each offered box, and its values on the host


class Enrol(msgspec.Struct, tag=0):
    """Tells the first rank what this one offers."""

    term: int
    version: int
    member: str
    offers: bytes


class Who(msgspec.Struct, tag=1):
    """Answered once a rank that is not `known` has reached this version."""

    term: int
    version: int
    known: list[str]


class Pull(msgspec.Struct, tag=2):
    """Answered once these have been posted, and sent to `member` on a channel."""

    term: int
    version: int
    pieces: list[Piece]
    member: str
    ticket: bytes


class Offerers(msgspec.Struct, tag=0):
    """The first rank's answer: which ranks offer what."""

    offers: dict[str, bytes] = {}
    everyone: bool = False  # no other rank will offer anything for this version


class Parts(msgspec.Struct, tag=1):
    """Says that the parts of a `Pull` have been sent, or why not."""

    refusal: str | None = None
    moved: bool = False


Request = Enrol | Who | Pull
requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
replies: msgspec.msgpack.Decoder[Offerers | Parts] = msgspec.msgpack.Decoder(Offerers | Parts)


def pulled(piece: Piece) -> Box:
    """The box of the values that answer for a piece."""
    return _grain(piece.name, piece.box)


def _grain(key: str, box: Box) -> Box:
    return scale_box(box) if key.startswith(PEAKS) else box


@dataclass
class _Sheet:
    posts: Posts = field(default_factory=dict)
    read: set[str] = field(default_factory=set)
    full: bool = False
    helpers: set[str] = field(default_factory=set)  # the members whose posts this rank has computed with


class Board:
    """The LoRA factors and FP8 maxima that this rank offers to the others, by version."""

    def __init__(
        self, membership: Membership, channels: PartChannels, published: Callable[[str], int | None]
    ) -> None:
        """`published` gives the last version of a member, as far as this rank knows."""
        self.term: int | None = None  # while every seat is taken
        self._last_term: int | None = None
        self._membership, self._channels, self._published = membership, channels, published
        self._sheets: dict[int, _Sheet] = {}  # by version
        self._enrolled: dict[str, Enrol] = {}
        self._settled = -1
        membership.server.handlers[JobService.EXCHANGE] = self._serve

    def follow(self, term: int | None, tally: Tally | None) -> None:
        """No version up to the complete one will be asked for any more."""
        settled = -1 if tally is None or tally.complete is None else tally.complete
        if term not in (None, self._last_term):  # a term that only pauses keeps what was posted in it
            self._last_term, self._sheets, self._enrolled = term, {}, {}
        self.term, self._settled = term, settled
        if self._sheets:
            self._sheets = {version: sheet for version, sheet in self._sheets.items() if version > settled}

    def begin(self, version: int) -> None:
        if version < (tried := max(self._sheets, default=version)):
            raise ValueError(f"versions must rise within a run, but {version} follows an attempt at {tried}")
        # Those of calls that failed would pile up.
        me = self._membership.me.id
        self._sheets = {v: s for v, s in self._sheets.items() if v == version or self._past(me, v)}
        self._sheets.setdefault(version, _Sheet()).helpers.clear()

    def depend(self, term: int, version: int, members: Iterable[str]) -> None:
        if term == self._last_term and version in self._sheets:
            self._sheets[version].helpers.update(members)

    def post(self, term: int, version: int, posts: Posts, *, full: bool) -> None:
        """With `full`, nothing more follows for this version."""
        if term != self._last_term:  # a thread that was at work when its term ended
            return
        sheet = self._sheets.setdefault(version, _Sheet())
        for key in sheet.read & posts.keys():
            if _plain(sheet.posts[key]) != _plain(posts[key]):
                raise ValueError(
                    f"other trainer ranks have used {key} from an earlier call for version {version}, and "
                    "the weights have changed since: publish them under a new number on every rank"
                )
        sheet.posts |= posts
        sheet.full |= full
        self._membership.changed.notify()

    async def _serve(self, connection: Connection) -> None:
        changed = self._membership.changed
        connection.on_end(changed.notify)
        async with contextlib.AsyncExitStack() as open_channel:
            channel: Sending | None = None
            while True:
                request = await connection.receive(requests)
                # The asker may have heard of a term first. If it is the one behind, it hangs up once it hears.
                while request.term != self.term or (reply := self._answer(request)) is None:
                    connection.check()
                    await changed.wait()
                if isinstance(reply, list):
                    assert isinstance(request, Pull)
                    if channel is None or channel.error:
                        await open_channel.aclose()
                        channel = await open_channel.enter_async_context(self._channels.to(request.member))
                    await send(channel, request.ticket, reply)
                connection.post(Parts() if isinstance(reply, list) else reply)

    def _answer(self, request: Request) -> Offerers | Parts | list[torch.Tensor] | None:
        if isinstance(request, Pull):
            return self._parts(request)
        if isinstance(request, Enrol):
            self._enrolled[request.member] = request
            self._membership.changed.notify()
            return Offerers()
        view = self._membership.view
        others = set(view.members if view else ()).difference(request.known)
        there = {m: e.offers for m in others if (e := self._enrolled.get(m)) and e.version >= request.version}
        everyone = all(self._past(member, request.version) for member in others - there.keys())
        return Offerers(there, everyone) if there or everyone else None

    def _past(self, member: str, version: int) -> bool:
        last = self._published(member)
        return last is not None and last >= version

    def _parts(self, pull: Pull) -> Parts | list[torch.Tensor] | None:
        me, view, version = self._membership.me.id, self._membership.view, pull.version
        moved = Parts(refusal=f"has other shards than it offered for version {version}", moved=True)
        if (sheet := self._sheets.get(version)) is None:
            if self._published(me) == version > self._settled:
                return moved
            if self._past(me, version) or max(self._sheets, default=-1) > version:
                return Parts(refusal=f"has gone past version {version}: use the same numbers on every rank")
            return None
        if view and self._past(me, version) and not sheet.helpers <= set(view.members):
            # Its replacement may have other weights, and then the two would scale one block differently.
            return Parts(
                refusal=f"has computed version {version} with a rank that is gone: "
                "publish under a new number on every rank"
            )
        if any(piece.name not in sheet.posts for piece in pull.pieces):
            return moved if sheet.full else None
        tensors = []
        for piece in pull.pieces:
            found = next((post for post in sheet.posts[piece.name] if post[0].contains(piece.box)), None)
            if found is None:
                return moved
            sheet.read.add(piece.name)
            tensors.append(found[1][pulled(piece).slices(_grain(piece.name, found[0]))])
        return tensors


def _plain(posts: list[tuple[Box, torch.Tensor]]) -> list[tuple[Box, bytes]]:
    return [(box, bits(tensor).numpy().tobytes()) for box, tensor in posts]
