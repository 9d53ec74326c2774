"""Reading one route of one version: from its holder, or from the relays to which the holder refers."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence

import anyio

from transport import TransportError
from transport._runtime.recorder import Operation, Recorder

from .._membership import Holding
from . import protocol
from .intake import Intake
from .protocol import Refused
from .read_client import ReadClient
from .staging import Landing

log = logging.getLogger("rl_bridge")
Connect = Callable[[str, str], Awaitable[ReadClient]]  # to a member, for the route of an origin
_MIB = 1 << 20
_BATCH_SECONDS = 0.02  # each relay adds about this much delay
_WINDOW = 8 * _MIB
_REFERRALS = 3
# A relay is left once it has fallen this many seconds behind a third of the route's known rate.
_SLACK, _SLOWER, _ASSUMED_RATE = 1.0, 3, 32 * _MIB


class Reading:
    def __init__(
        self,
        intake: Intake,
        holding: Holding,
        connect: Connect,
        recorder: Recorder,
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
        origin.ask(self._route, self._request(only=[], strict=self._strict, mappable=mappable))
        answer: protocol.Mapped | protocol.Batch = await origin.answer((protocol.Mapped, protocol.Batch))
        return await self._map(origin, answer) if isinstance(answer, protocol.Mapped) else None

    async def run(self) -> Landing | None:
        """Returns the mapped version, or None once the intake has every piece."""
        intake, route = self._intake, self._route
        origin = await self._connect(self._holding.member, self._holding.member)
        mappable = intake.writer is None or origin.link.backend.durable_mappings
        chain, started = -1, time.monotonic()
        for attempt in range(_REFERRALS):
            lacking = intake.lacking()
            if not lacking or intake.damaged:
                break
            first = attempt == 0
            offer = intake.id if self._serve else None
            read = self._request(
                lacking, strict=self._strict and first, mappable=mappable and first, chain=chain, offer=offer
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
        while lacking := intake.lacking():  # a damaged delta is asked for again without a base, so this ends
            await self._direct(origin, lacking)
        route.measured(intake.dense_bytes, time.monotonic() - started, whole=True)
        return None

    def _recorded(self, kind: str, source: ReadClient, pieces: int) -> Operation:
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

    def _request(self, only: Sequence[int], **options: object) -> protocol.Read:
        intake, rate = self._intake, self._route.rate
        return protocol.Read(
            self._holding.stamp,
            self._holding.digest,
            only=None if len(only) == len(intake.have) else list(only),
            base=None if intake.damaged else intake.base,
            batch=self._batch,
            rate=rate,
            **options,  # type: ignore[arg-type]
        )

    @property
    def _batch(self) -> int:
        rate = self._route.rate
        wanted = 4 * _MIB if rate is None else int(max(_MIB, min(rate * _BATCH_SECONDS, 1 << 30)))
        return min(wanted, _WINDOW) if self._intake.writer else wanted

    async def _follow(self, origin: ReadClient, legs: list[protocol.Leg], lacking: list[int]) -> None:
        left, shares = set(lacking) - self._trial(lacking), []
        for leg in legs:
            shares.append(sorted(left if leg.indices is None else left.intersection(leg.indices)))
            left.difference_update(shares[-1])
        if rest := sorted(set(lacking).difference(*shares)):
            await self._direct(origin, rest)
        for leg, indices in zip(legs, shares, strict=True):
            if indices and not await self._relayed(leg, indices):
                return

    def _trial(self, lacking: list[int]) -> set[int]:
        """A few last pieces to take from the holder, once: only its rate shows whether a relay is slow."""
        sizes, chosen, nbytes = self._route.wanted.sizes, set(), 0
        budget = 0 if self._route.tried_directly else min(4 * _MIB, self._route.wanted.nbytes // 50)
        for index in reversed(lacking[-256:]):
            if nbytes + sizes[index] <= budget:
                chosen.add(index)
                nbytes += sizes[index]
        return chosen if nbytes >= _MIB else set()

    async def _direct(self, origin: ReadClient, indices: list[int]) -> None:
        origin.ask(self._route, self._request(indices))
        await self._receive(origin, indices, await origin.answer(protocol.Batch))

    async def _relayed(self, leg: protocol.Leg, indices: list[int]) -> bool:
        rate = (self._route.rate or _ASSUMED_RATE) / _SLOWER
        lead = _SLACK + max(self._batch, 4 * _MIB) / rate

        def keep_pace(nbytes: int) -> None:
            pace.deadline = min(pace.deadline + nbytes / rate, anyio.current_time() + lead)

        try:
            with anyio.move_on_after(lead) as pace:
                relay = await self._connect(leg.member, self._holding.member)
                relay.ask(self._route, self._request(indices, intake=leg.intake))
                await self._receive(relay, indices, await relay.answer(protocol.Batch), keep_pace)
                return True
            log.info("leaving a relay that is too slow")
        except (Refused, TransportError) as error:
            log.info("leaving a relay: %s", error)
        return False

    async def _receive(
        self,
        source: ReadClient,
        indices: list[int],
        batch: protocol.Batch,
        on_batch: Callable[[int], None] | None = None,
    ) -> None:
        intake, sizes = self._intake, self._route.wanted.sizes
        started, wire, dense, at = time.monotonic(), intake.wire_bytes, intake.dense_bytes, 0
        with self._recorded("read", source, len(indices)) as event:
            while True:
                if not 0 < batch.count <= len(indices) - at:
                    raise source.link.control.violation("it sent more pieces than were asked for")
                taken, at = indices[at : at + batch.count], at + batch.count
                nbytes = sum(map(sizes.__getitem__, taken))
                event.tensor, event.size = self._route.uses[taken[0]].piece.name, event.size + nbytes
                await intake.take(source, batch, taken)
                event.bytes = intake.wire_bytes - wire
                if on_batch:
                    on_batch(nbytes)
                if at == len(indices):
                    break
                batch = await source.answer(protocol.Batch)
        source.link.control.post(protocol.Received())
        seconds = max(time.monotonic() - started, math.ulp(1))
        source.rate = (intake.wire_bytes - wire) / seconds
        if on_batch is None:
            self._route.measured(intake.dense_bytes - dense, seconds, whole=False)
