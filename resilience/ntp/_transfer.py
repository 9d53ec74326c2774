"""Filling a rank's state from whoever holds it, through the planner and over ordinary links."""

import random
from collections.abc import Sequence

import msgspec
from msgspec.msgpack import Decoder

from transport import PeerLost
from transport._link import Connection, Link, Service, Settings
from transport._runtime import Copies, Tasks, in_thread
from transport.backends import Payload

from .._errors import LayoutError
from .._layout import Box, planner
from .._membership import Member, Membership, Stamp
from ._epochs import Epoch
from ._state import Contents, State
from ._units import Seat

_Wanted = list[tuple[str, Box]]


class _Ask(msgspec.Struct):
    """Without boxes it is answered by `Contents`. With them, by their bytes and then by `_Sent`."""

    stamp: Stamp
    seat: Seat
    boxes: _Wanted | None = None


class _Sent(msgspec.Struct):
    unchanged: bool


_asks, _contents, _sent = Decoder(_Ask), Decoder(Contents), Decoder(_Sent)


class Transfers:
    """Lives on the engine. The caller's thread clears a state's stamp before it changes the state."""

    def __init__(self, membership: Membership, settings: Settings) -> None:
        self.states: list[State] = []
        self.bytes_fetched = 0
        self._membership, self._settings = membership, settings
        membership.server.handlers[Service.STATE] = self._serve

    async def fill(self, state: State, epoch: Epoch) -> None:
        """At the start of training every element comes from its owner, so that all copies are equal."""
        me = self._membership.me
        own = [state] if state.place.initial else [old for old in self.states if old.stamp == epoch.stamp]
        others = {
            str(seat): (seat, random.Random(me.id).choice(members))
            for seat, members in epoch.holders.items()
            if all(seat != old.seat for old in own)
        }
        if own and not (epoch.initial and state.seat.rank):
            contents, source = await in_thread(own[0].contents), "its own earlier one"
        else:
            seat, member = next(iter(others.values()))
            contents, source = await self._describe(member, _Ask(epoch.stamp, seat)), member.label

        def plan() -> dict[str, _Wanted]:
            state.adopt(contents, source)
            wanted = state.layout(contents, state.seat)
            missing = planner.everything(wanted)
            for old in own:
                held = {"": state.layout(contents, old.seat, owned=epoch.initial)}
                local = planner.plan(wanted, missing, held, cast=False)
                missing, boxes = local.missing, _boxes(local).get("", [])
                if old is not state:
                    Copies(zip(state.views(contents, boxes), old.views(contents, boxes), strict=True)).run()
            layouts = {
                key: state.layout(contents, seat, owned=epoch.initial) for key, (seat, _) in others.items()
            }
            remote = planner.plan(wanted, missing, layouts, cast=False, seed=me.id)
            if remote.missing:
                raise LayoutError(f"no rank holds all of {next(iter(remote.missing))!r}: check its Split")
            return _boxes(remote)

        reads = await in_thread(plan)
        if state.place.initial:  # What it owns is never overwritten, so others may read while it does.
            state.stamp, self.states = epoch.stamp, [state]
            self._membership.changed.notify()
        errors: list[Exception] = []

        def failed(error: Exception) -> None:
            errors.append(error)
            tasks.cancel()

        tasks = Tasks(failed)
        try:
            for key, boxes in reads.items():
                seat, member = others[key]
                tasks.start(self._read, member, _Ask(epoch.stamp, seat, boxes), state, contents)
            await tasks.join()
        finally:
            await tasks.stop()
        if errors:
            raise errors[0]

    async def _dial(self, member: Member, ask: _Ask) -> Link:
        link = await Link.dial(member.address, Service.STATE, self._settings, member.label, sending=False)
        link.control.post(ask)
        return link

    async def _describe(self, member: Member, ask: _Ask) -> Contents:
        link = await self._dial(member, ask)
        try:
            return await link.control.receive(_contents)
        finally:
            await link.aclose()

    async def _read(self, member: Member, ask: _Ask, state: State, contents: Contents) -> None:
        payload = await in_thread(lambda: Payload(state.views(contents, ask.boxes or ())))
        link = await self._dial(member, ask)
        try:
            await link.run(lambda: link.backend.recv(payload))
            if not (await link.control.receive(_sent)).unchanged:
                raise PeerLost(f"{member.label} has moved on to another step")
            self.bytes_fetched += payload.nbytes
        finally:
            await link.aclose()

    async def _serve(self, connection: Connection) -> None:
        changed = self._membership.changed
        link = await Link.accept(connection, self._membership.server, self._settings, sending=True)
        try:
            connection.on_end(changed.notify)
            await self._answer(link, await connection.receive(_asks))
            await changed.until(lambda: connection.error)  # closing first could cut the last bytes off
        finally:
            await link.aclose()

    async def _answer(self, link: Link, ask: _Ask) -> None:
        while not (found := _find(self.states, ask)):  # the first one may still be loading
            link.control.check()
            await self._membership.changed.wait()
        state, contents = found, await in_thread(found.contents)
        if ask.boxes is None:
            link.control.post(contents)
            return
        try:
            payload = await in_thread(lambda: Payload(state.views(contents, ask.boxes or ())))
        except (LookupError, ValueError):
            raise link.control.violation("it asked for boxes that are not held here") from None
        await link.run(lambda: link.backend.send(payload))
        link.control.post(_Sent(state.stamp == ask.stamp))


def _find(states: Sequence[State], ask: _Ask) -> State | None:
    return next((state for state in states if (state.stamp, state.seat) == (ask.stamp, ask.seat)), None)


def _boxes(plan: planner.Plan) -> dict[str, _Wanted]:
    return {holder: [(use.piece.name, use.piece.box) for use in uses] for holder, uses in plan.reads.items()}
