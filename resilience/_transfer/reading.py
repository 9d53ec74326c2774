"""Reading one route of one version: from its holder, or from the relays to which the holder refers."""

import bisect
import logging
import math
import time
from collections.abc import Awaitable, Callable

import anyio
import numpy as np
from numpy.typing import NDArray

from transport import TransportError
from transport._runtime import fault_point
from transport._runtime.cuda import streams
from transport._runtime.recorder import Operation

from .._membership import Holding, MemberEvent, MemberRecorder
from . import protocol
from .intake import Intake
from .pacing import BATCH_SECONDS, LONG_ROUTE, MIB, STRETCH, gil_is_busy
from .protocol import Refused
from .read_client import ReadClient
from .route import WINDOW
from .staging import Landing
from .wanted import spans

log = logging.getLogger("rl_bridge")
Connect = Callable[[str, str], Awaitable[ReadClient]]  # to a member, for the route of an origin
_Pieces = NDArray[np.bool_]  # which of the route's
_REFERRALS = 3
# A relay is left once it has fallen this many seconds behind a third of the route's known rate.
_SLACK, _SLOWER, _ASSUMED_RATE = 1.0, 3, 32 * MIB


class Reading:
    """Fills one intake."""

    def __init__(
        self,
        intake: Intake,
        holding: Holding,
        connect: Connect,
        recorder: MemberRecorder,
        *,
        strict: bool,
        serve: bool,
    ) -> None:
        self._intake, self._route, self._holding, self._connect = intake, intake.route, holding, connect
        self._recorder = recorder
        self._strict, self._serve = strict, serve and intake.writer is None

    async def reserve(self) -> Landing | None:
        """Map the version if that needs no staging. Otherwise only make sure that the holder keeps it."""
        origin = await self._connect(self._holding.member, self._holding.member)
        mappable = origin.link.backend.durable_mappings
        origin.ask(self._route, self._request([], strict=self._strict, mappable=mappable))
        answer: protocol.Mapped | protocol.Batch = await origin.answer((protocol.Mapped, protocol.Batch))
        return await self._map(origin, answer) if isinstance(answer, protocol.Mapped) else None

    async def run(self) -> Landing | None:
        """Returns the mapped version, or None once the intake has every piece."""
        intake, route = self._intake, self._route
        origin = await self._connect(self._holding.member, self._holding.member)
        mappable = intake.writer is None or origin.link.backend.durable_mappings
        if not origin.link.backend.same_host:  # nothing can be mapped, so the holder need not wait for this
            await intake.make_room()
        chain, started = -1, time.monotonic()
        for attempt in range(_REFERRALS):
            lacking = ~intake.have
            if not lacking.any() or intake.damaged:
                break
            first = attempt == 0
            offer = intake.id if self._serve else None
            read = self._request(
                spans(lacking),
                strict=self._strict and first,
                mappable=mappable and first,
                chain=chain,
                offer=offer,
            )
            origin.ask(route, read)
            answer: protocol.Mapped | protocol.Referral | protocol.Batch
            answer = await origin.answer((protocol.Mapped, protocol.Referral, protocol.Batch))
            if isinstance(answer, protocol.Mapped):
                return await self._map(origin, answer)
            if isinstance(answer, protocol.Batch):
                await self._receive(origin, lacking, answer)
            else:
                chain = answer.chain
                await self._follow(origin, answer.legs, lacking)
        while not intake.have.all():  # a damaged delta is asked for again without a base, so this ends
            await self._direct(origin, ~intake.have)
        route.measured(intake.dense_bytes, time.monotonic() - started, whole=True)
        return None

    def _recorded(self, kind: str, source: ReadClient, pieces: int) -> Operation[MemberEvent]:
        stamp = self._holding.stamp
        return self._recorder.operation(
            kind,
            peer=source.member,
            backend=source.link.name,
            run=stamp.run,
            version=stamp.version,
            tensors=pieces,
        )

    async def _map(self, origin: ReadClient, answer: protocol.Mapped) -> Landing:
        with self._recorded("map", origin, len(self._route.uses)) as event:
            event.size = self._route.wanted.nbytes
            return await origin.map(self._route, answer)

    def _request(self, only: protocol.Spans, **options: object) -> protocol.Read:
        intake, route = self._intake, self._route
        return protocol.Read(
            self._holding.stamp,
            self._holding.digest,
            only=None if only == [(0, len(intake.have))] else only,
            base=intake.base if route.ready and not intake.damaged else None,
            window=WINDOW if intake.writer else 0,
            on_gpu=streams.gpu(route.place.device) is not None,
            busy=route.staging is not None and route.wanted.nbytes >= LONG_ROUTE and gil_is_busy(),
            **options,  # type: ignore[arg-type]
        )

    async def _follow(self, origin: ReadClient, legs: list[protocol.Leg], lacking: _Pieces) -> None:
        left, shares = lacking & ~self._trial(), []
        for leg in legs:
            offered = np.full_like(left, leg.only is None)
            for start, stop in leg.only or ():
                offered[start:stop] = True
            shares.append(left & offered)
            left &= ~offered
            lacking = lacking & ~shares[-1]
        if lacking.any():
            await self._direct(origin, lacking)
        for leg, share in zip(legs, shares, strict=True):
            if share.any() and not await self._relayed(leg, share):
                return

    def _trial(self) -> _Pieces:
        """A few last pieces to take from the holder, once: only its rate shows whether a relay is slow."""
        wanted, chosen = self._route.wanted, np.zeros_like(self._intake.have)
        if not (self._route.tried_directly or self._intake.base):
            first = bisect.bisect_left(wanted.starts, wanted.nbytes - min(4 * MIB, wanted.nbytes // 50))
            chosen[first:] = wanted.nbytes - wanted.starts[first] >= MIB
        return chosen

    async def _direct(self, origin: ReadClient, pieces: _Pieces) -> None:
        origin.ask(self._route, self._request(spans(pieces)))
        await self._receive(origin, pieces, await origin.answer(protocol.Batch))

    async def _relayed(self, leg: protocol.Leg, pieces: _Pieces) -> bool:
        rate, whole = (self._route.rate or _ASSUMED_RATE) / _SLOWER, False
        lead = _SLACK + max(_SLOWER * STRETCH * BATCH_SECONDS, 4 * MIB / rate)

        def keep_pace(nbytes: int) -> None:
            pace.deadline = min(pace.deadline + nbytes / rate, anyio.current_time() + lead)

        await self._intake.make_room()
        try:
            with anyio.move_on_after(lead) as pace:
                relay = await self._connect(leg.member, self._holding.member)
                relay.ask(self._route, self._request(spans(pieces), intake=leg.intake))
                await self._receive(relay, pieces, await relay.answer(protocol.Batch), keep_pace)
            if not (whole := not pace.cancelled_caught):
                log.info("leaving a relay that is too slow")
        except (Refused, TransportError) as error:
            log.info("leaving a relay: %s", error)
        fault_point("relay.ended", whole)
        return whole

    async def _receive(
        self,
        source: ReadClient,
        pieces: _Pieces,
        first: protocol.Batch,
        on_batch: Callable[[int], None] | None = None,
    ) -> None:
        intake, wanted, answers = self._intake, self._route.wanted, [first]
        try:
            await intake.make_room()
        except MemoryError:
            source.abandon()  # the first batch is on its way
            raise
        started, wire, dense = time.monotonic(), intake.wire_bytes, intake.dense_bytes
        with self._recorded("read", source, int(np.count_nonzero(pieces))) as event:
            for at, stop in spans(pieces):
                while at < stop:
                    batch = answers.pop() if answers else await source.answer(protocol.Batch)
                    if not 0 < batch.count <= stop - at:
                        raise source.link.control.violation("it sent more pieces than were asked for")
                    nbytes = wanted.count([(at, at + batch.count)])
                    event.tensor, event.size = wanted.pieces[at].name, event.size + nbytes
                    await intake.take(source, batch, at)
                    event.bytes, at = intake.wire_bytes - wire, at + batch.count
                    if on_batch:
                        on_batch(nbytes)
        source.link.control.post(protocol.Received())
        seconds = max(time.monotonic() - started, math.ulp(1))
        source.rate = (intake.wire_bytes - wire) / seconds
        if on_batch is None:
            self._route.measured(intake.dense_bytes - dense, seconds, whole=False)
