"""Small tensors that trainer ranks need from each other in order to compute one version.

A rank posts what it has, and others pull it, so a rank waits only for those that hold what it lacks. The
first rank's I/O thread tells who offers what; that is asked once, and again only after a layout has changed.
"""

import functools
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, TypeVar

import anyio
import msgspec
import torch

from resilience import Box, LayoutError
from resilience._layout import Piece, ShardLayout, planner
from resilience._membership import JobService, Membership, View
from transport import PeerLost, ProtocolError
from transport._link import Connection, Settings
from transport._runtime import DTYPES, async_fault_point, in_thread, together, unless

from .channels import PartChannels
from .contributions import Board, Enrol, Offerers, Parts, Posts, Pull, Request, Who, pulled, replies
from .recipe import Recipe

R = TypeVar("R")
_Route = dict[str, list[tuple[str, Piece]]]  # by key: each piece, and the member that has it


class PulledPart(NamedTuple):
    """Values that another rank has sent."""

    key: str
    box: Box  # of `tensor`: blocks for maxima, and elements for a factor
    tensor: torch.Tensor


class Trade(NamedTuple):
    """One rank's exchange for one version."""

    term: int
    version: int
    recipe: Recipe


class _Moved(Exception):
    """A rank no longer offers what it did when the route was planned."""


class Exchange:
    """One call of `trade` at a time."""

    def __init__(
        self, membership: Membership, settings: Settings, published: Callable[[str], int | None]
    ) -> None:
        self.awaited: set[str] = set()  # the members that are being waited for
        self._membership, self._channels = membership, PartChannels(membership, settings)
        self.board = Board(membership, self._channels, published)
        self._connections: dict[str, Connection] = {}
        self._route: _Route | None = None
        self._planned_for: object = None

    async def trade(
        self, term: int | None, version: int, recipe: Recipe, work: Callable[[Trade], Awaitable[None]]
    ) -> None:
        """Run `work`, which may `post` and `pull`, for as long as the trainer stays in this term."""
        membership, board = self._membership, self.board

        async def run(term: int) -> None:
            board.begin(version)  # before any wait, while the board is still this term's
            members = self._view.members  # a rank can be replaced within a term
            if self._planned_for != (term, members, recipe):
                await self.aclose()
                self._planned_for, self._route = (term, members, recipe), None
            enrol = Enrol(term, version, membership.me.id, recipe.offers.encoded)
            await self._ask(members[0], enrol, Offerers)
            await work(Trade(term, version, recipe))

        def changed() -> Awaitable[object]:
            return membership.changed.until(lambda: board.term != term)

        if term is not None and term == board.term and await unless(changed, lambda: run(term)):
            return
        membership.check()
        reason = membership.view.reason if membership.view else "this rank has no seat"
        raise PeerLost(
            f"version {version} needs data from other trainer ranks, but the trainer has changed ({reason}); "
            "publish again on every rank"
        )

    def post(self, trade: Trade, posts: Posts, *, full: bool) -> None:
        offered = {key: posts[key] for key in posts if key in trade.recipe.offers.entries}
        self.board.post(trade.term, trade.version, offered, full=full)

    async def pull(self, trade: Trade, keys: Collection[str]) -> list[PulledPart]:
        """All that this rank lacks of these keys."""
        if not any(key in trade.recipe.wants.entries for key in keys):
            return []
        if self._route is not None:
            try:
                return await self._follow(trade, self._route, keys)
            except _Moved:
                self._route = None
        self._route = await self._plan(trade)
        try:
            return await self._follow(trade, self._route, keys)
        except _Moved as moved:
            raise LayoutError(*moved.args) from None

    async def aclose(self) -> None:
        await async_fault_point("exchange.closing")
        while self._connections:
            with anyio.CancelScope(shield=True):
                await self._connections.popitem()[1].aclose()

    def why_waiting(self) -> str | None:
        if self.board.term is None:
            return "needs data from other trainer ranks, but not all of them have joined"
        late = ", ".join(sorted(map(self._membership.roster.label, self.awaited))[:8])
        return f"needs data from other ranks, and these have not reached it: {late}" if late else None

    @property
    def _view(self) -> View:
        if (view := self._membership.view) is None:
            self._membership.check()
            raise PeerLost("this rank has lost its seat among the trainer ranks; publish again on every rank")
        return view

    async def _plan(self, trade: Trade) -> _Route:
        wants, me = trade.recipe.wants, self._membership.me
        missing = {name: entry.boxes for name, entry in wants.entries.items()}
        holders: dict[str, ShardLayout] = {}

        def plan(news: dict[str, bytes]) -> planner.Plan:
            holders.update((member, ShardLayout.decode(data)) for member, data in news.items())
            return planner.plan(wants, missing, holders, cast=False, seed=me.id)

        while True:
            view, known = self._view, [me.id, *holders]
            self.awaited = set(view.members) - set(known)
            news = await self._ask(view.members[0], Who(trade.term, trade.version, known), Offerers)
            made = await in_thread(functools.partial(plan, news.offers))
            self.awaited = set()
            if not made.missing:
                route: _Route = {}
                for member, uses in made.reads.items():
                    for use in uses:
                        route.setdefault(use.piece.name, []).append((member, use.piece))
                return route
            if news.everyone:
                key, boxes = next(iter(made.missing.items()))
                raise LayoutError(
                    f"{me.label} needs {boxes[0]} of {key}, which no other rank offers; check the shards' "
                    "offsets, give every rank the same fp8= and lora=, and split all replicas alike"
                )

    async def _follow(self, trade: Trade, route: _Route, keys: Collection[str]) -> list[PulledPart]:
        membership, wants = self._membership, trade.recipe.wants.entries
        parts: list[PulledPart] = []

        async def pull_from(member: str, pieces: list[Piece]) -> None:
            with self._channels.ticket() as (ticket, arrived):
                pull = Pull(trade.term, trade.version, pieces, membership.me.id, ticket)
                if (reply := await self._ask(member, pull, Parts)).refusal:
                    error = _Moved if reply.moved else PeerLost
                    raise error(f"{membership.roster.label(member)} {reply.refusal}")
                (tensors,) = await membership.changed.until(lambda: arrived)
            asked_for = [(pulled(p).shape, DTYPES[wants[p.name].dtype]) for p in pieces]
            if [(tensor.shape, tensor.dtype) for tensor in tensors] != asked_for:
                raise ProtocolError(f"{membership.roster.label(member)} sent other parts than were asked for")
            parts.extend(PulledPart(p.name, pulled(p), t) for p, t in zip(pieces, tensors, strict=True))
            self.awaited.discard(member)

        asked: dict[str, list[Piece]] = {}
        for key in keys:
            for member, piece in route.get(key, ()):
                asked.setdefault(member, []).append(piece)
        self.board.depend(trade.term, trade.version, asked)
        self.awaited = set(asked)
        await together(functools.partial(pull_from, member, pieces) for member, pieces in asked.items())
        return parts

    async def _ask(self, member: str, request: Request, kind: type[R]) -> R:
        # Taken out meanwhile, so that the answer to a cancelled request is never read as that to the next.
        connection = self._connections.pop(member, None)
        if connection and connection.error:
            await connection.aclose()
            connection = None
        connection = connection or await self._membership.dial(member, JobService.EXCHANGE)
        try:
            connection.post(request)
            reply: msgspec.Struct = await connection.receive(replies)
            if not isinstance(reply, kind):
                raise connection.violation("its answer does not fit the question")
        except BaseException:
            await connection.aclose()
            raise
        self._connections[member] = connection
        return reply
