"""A training rank as a holder and a reader of state. The bytes move as a weight sync's do."""

import contextlib
import functools
import random

import msgspec
from msgspec.msgpack import Decoder

from transport import PeerLost
from transport._link import Settings
from transport._runtime import Copies, Lock, in_thread, msgpack, together

from .._agreement import Failure
from .._layout import Missing, Shard, ShardLayout, planner
from .._membership import Holding, MemberRecord, Membership, Stamp, questions
from .._transfer import (
    CHANGED,
    Describer,
    Fetcher,
    FetchRequest,
    InPlace,
    Live,
    MemoryPlace,
    Read,
    Refused,
    Serving,
    Target,
)
from ._epochs import Epoch
from ._state import Contents, TrainingState
from ._units import Seat

_TOPIC = "state"
_COPIES = 2  # holders asked for each seat: they share the reads, and one takes over if the other is lost


class _Ask(msgspec.Struct, frozen=True):
    stamp: Stamp
    seat: Seat
    initial: bool  # then only what the seat owns, so that all copies start equal


class _Offer(msgspec.Struct):
    contents: Contents
    digest: bytes


_asks, _offers = Decoder(_Ask), Decoder(_Offer)


class Recovery:
    """Fills a rank's new state and serves its old ones. The caller clears a state's stamp before changing it."""

    def __init__(self, membership: Membership, settings: Settings) -> None:
        self.states: list[TrainingState] = []
        self._membership, self._settings = membership, settings
        self._offered: dict[_Ask, Live] = {}
        self._offering = Lock()
        membership.topics[_TOPIC] = self._offer
        Serving(membership, settings, self)

    def keep_only(self, *states: TrainingState) -> None:
        self.states, self._offered = list(states), {}

    async def fill(self, state: TrainingState, epoch: Epoch) -> None:
        own = [state] if state.place.initial else [old for old in self.states if old.stamp == epoch.stamp]
        if own and not (epoch.initial and state.seat.rank):
            contents, source = await in_thread(own[0].contents), "its own earlier one"
        else:
            holding, contents = (await self._gather_offers(epoch, own, first=True)).popitem()
            source = self._membership.roster.label(holding.member)
        missing = await in_thread(lambda: _copy_own(state, own, contents, source, initial=epoch.initial))
        if state.place.initial:  # What it owns is never overwritten, so others may read while it does.
            state.stamp, self.states = epoch.stamp, [state]
            self._membership.changed.notify()
        if missing:
            target = await in_thread(lambda: Target(None, _shards(state, contents, missing), 0, 1))
            await self._fetch(target, list(await self._gather_offers(epoch, own)))

    async def _gather_offers(
        self, epoch: Epoch, own: list[TrainingState], *, first: bool = False
    ) -> dict[Holding, Contents]:
        """From the holders of every other seat, or only of the `first`."""
        membership, offers, errors = self._membership, {}, []

        async def ask(seat: Seat, member: MemberRecord) -> None:
            body = msgspec.msgpack.encode(_Ask(epoch.stamp, seat, epoch.initial))
            try:
                offer = msgpack.from_peer(
                    _offers, await questions.ask(membership, member, membership.lease, _TOPIC, body)
                )
                offers[Holding(member.id, epoch.stamp, offer.digest)] = offer.contents
            except PeerLost as error:
                errors.append(error)

        seats = [seat for seat in epoch.holders if all(seat != old.seat for old in own)]
        await together(
            functools.partial(ask, seat, member)
            for seat in (seats[:1] if first else seats)
            for member in random.Random(membership.me.id).sample(
                epoch.holders[seat], min(_COPIES, len(epoch.holders[seat]))
            )
        )
        if errors and not offers:
            raise errors[0]
        return offers

    async def _fetch(self, target: Target, holdings: list[Holding]) -> None:
        place = MemoryPlace(self._settings.device, pinned=False)
        # No staging: nobody trains on this state before it is whole.
        request = FetchRequest(
            target, place, holdings, strict=False, own=None, writer=lambda got: got.copies(target).run()
        )
        try:
            async with contextlib.aclosing(Fetcher(self._membership, self._settings, serve=False)) as fetcher:
                await fetcher.fetch(request)
        except Refused as refusal:
            raise PeerLost(str(refusal)) from None

    # As a holder

    async def _offer(self, body: bytes) -> bytes:
        ask = msgpack.decode(_asks, body)
        state = await self._membership.changed.until(lambda: self._find(ask))  # it may still be loading
        async with self._offering:
            contents, offered = await in_thread(state.contents), self._offered
            if not (ask in offered and offered[ask].readable()):
                held = planner.everything(state.layout(contents, state.seat, owned=ask.initial))
                offered[ask] = await in_thread(
                    lambda: InPlace().hold(Describer().describe(_shards(state, contents, held)))
                )
        return msgspec.msgpack.encode(_Offer(contents, offered[ask].layout.digest))

    def _find(self, ask: _Ask) -> TrainingState | None:
        return next(
            (state for state in self.states if (state.stamp, state.seat) == (ask.stamp, ask.seat)), None
        )

    def layout(self, digest: bytes) -> ShardLayout | None:
        return next((live.layout for live in self._offered.values() if live.layout.digest == digest), None)

    def find(self, read: Read) -> Live | Failure:
        for ask, live in self._offered.items():
            if (ask.stamp, live.layout.digest) == (read.stamp, read.digest) and self._find(ask):
                return live
        return CHANGED

    def buffers(self) -> list[int]:
        return []


def _copy_own(
    state: TrainingState, own: list[TrainingState], contents: Contents, source: str, *, initial: bool
) -> Missing:
    """Fill a new state from this rank's earlier ones, and return what is still missing."""
    state.adopt(contents, source)
    wanted = state.layout(contents, state.seat)
    missing = planner.everything(wanted)
    for old in own:
        plan = planner.plan(
            wanted, missing, {"": state.layout(contents, old.seat, owned=initial)}, cast=False
        )
        missing, boxes = plan.missing, [(use.piece.name, use.piece.box) for use in plan.reads.get("", ())]
        if old is not state:
            Copies(zip(state.views(contents, boxes), old.views(contents, boxes), strict=True)).run()
    return missing


def _shards(state: TrainingState, contents: Contents, boxes: Missing) -> dict[str, list[Shard]]:
    shapes, shards = {item.name: item.shape for item in contents.items}, dict[str, list[Shard]]()
    flat = [(name, box) for name, some in boxes.items() for box in some]
    for (name, box), view in zip(flat, state.views(contents, flat), strict=True):
        shards.setdefault(name, []).append(Shard(view, shapes[name], box.offset))
    return shards
