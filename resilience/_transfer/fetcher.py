"""Getting one version: plan the missing boxes against the present holders, read, and repeat until none is missing.

A first sync, a late join, a failover and a reshard are all this one loop.
"""

import asyncio
import functools
import random
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field

import anyio

from transport import BackendUnavailable, TransportError
from transport._link import Settings
from transport._runtime import in_thread, together

from .._agreement import Failure, Fault
from .._layout import Missing, Needs, ShardLayout, check, check_comparable, planner, tie_error
from .._membership import TRAINER, Holding, MemberRecord, Membership
from .intake import Intake, Writer
from .live import CHANGED, Live
from .placement import MemoryPlace
from .protocol import Refused
from .read_clients import ReadClients
from .reading import Reading
from .route import Route
from .snapshot_refs import Meter
from .staging import Landing, check_ties
from .target import Target

_AT_ONCE = 16
_GRACE = 0.1  # seconds in which a read that is no longer needed may end, and so keep its link
_Failures = dict[str, Failure | TransportError]


@dataclass
class _Step:
    routes: dict[str, Route]
    missing: Missing


@dataclass(frozen=True)
class FetchRequest:
    """What to fetch, from whom, and where to put it."""

    target: Target
    place: MemoryPlace
    holdings: Sequence[Holding]
    strict: bool
    own: Live | None
    # Without staging, a version is first only reserved, and later fetched through the writer.
    reserve: bool = False
    writer: Writer | None = None
    manifest: ShardLayout | None = None  # that of the version in `own`


@dataclass
class Fetched:
    """What one fetch has brought."""

    landings: list[Landing] = field(default_factory=list)
    reserved: bool = False  # some of it has yet to be read
    manifest: ShardLayout | None = None


class Fetcher:
    """A reader's plans, staging and links, which it keeps from one version to the next."""

    def __init__(self, membership: Membership, settings: Settings, *, serve: bool) -> None:
        self.sources = ReadClients(membership, settings)
        self.intakes: dict[bytes, Intake] = {}  # of the last fetch
        self.received = Meter()
        self.plans_made = 0
        self._membership, self._serve = membership, serve
        self._layouts: dict[bytes, ShardLayout] = {}
        self._checked: tuple[bytes, ShardLayout, Needs] | None = None  # a digest, and a manifest that fits
        self._steps: dict[Hashable, _Step] = {}  # those of the last fetch, which own the staging memory

    async def fetch(self, request: FetchRequest) -> Fetched:
        """What lands stays valid until `sources.release`, which must come before the next fetch.

        Raises `Refused` if the holders cannot supply it.
        """
        await self._stop_relaying()
        await self.sources.prune()
        target, fetched = request.target, Fetched()
        untried = {holding.member: holding for holding in request.holdings}
        digests = {digest for holding in request.holdings for digest in (holding.digest, holding.manifest)}
        self._layouts = {digest: layout for digest, layout in self._layouts.items() if digest in digests}
        failures: _Failures = {}
        fetched.manifest, needs = await self._check(request, untried, failures)
        missing = needs.missing
        # Names what is missing, by how that came about.
        key: tuple[Hashable, ...] = (target.layout.digest, fetched.manifest and fetched.manifest.digest)
        used: set[Hashable] = set()
        while (tier := self._nearest(untried)) and (missing or not used):
            failed = await _each(tier, functools.partial(self._describe, request))
            if not failed:
                # Nested, since the plan for a second tier covers only what the first one has left.
                key += (tuple((holding.member, holding.digest) for holding in tier),)
                used.add(key)
                if key not in self._steps:
                    self._keep_steps(used)  # free before allocating
                    self._steps[key] = await self._plan(request, needs, missing, tier)
                step, before = self._steps[key], len(fetched.landings)
                reads = [holding for holding in tier if holding.member in step.routes]
                failed = await _each(reads, functools.partial(self._read, request, step, fetched))
                arrived = (use for landing in fetched.landings[before:] for use in landing.uses)
                rest = functools.partial(planner.remaining, missing, arrived)
                missing = await in_thread(rest) if failed else step.missing
            if failed:
                failures |= failed
                key = (object(),)
            for member in failed or [holding.member for holding in tier]:
                del untried[member]
        self._keep_steps(used)
        if missing and not failures:
            check_comparable(needs, missing)
        if missing:
            raise self._why(missing, failures, everyone_answered=not untried)
        if fetched.reserved and needs.ties:
            raise tie_error(*next(iter(needs.ties.items())), "without staging they cannot be compared")
        fetched.landings = landings = [landing for landing in fetched.landings if landing.views]
        if request.writer and not landings:
            self.sources.release()  # all is written, and the holder's next version would cut a link that it lends to
        if any(landing.has_checks or not landing.prepared(target) for landing in landings):
            await in_thread(lambda: _prepare(landings, target))
        return fetched

    async def aclose(self) -> None:
        self._steps, self.intakes = {}, {}
        await self.sources.aclose()

    def _keep_steps(self, keys: set[Hashable]) -> None:
        self._steps = {key: step for key, step in self._steps.items() if key in keys}

    async def _stop_relaying(self) -> None:
        """Staging is about to be overwritten, so nobody may be reading it."""
        intakes, self.intakes = list(self.intakes.values()), {}
        with anyio.CancelScope(shield=True):
            give_up = anyio.current_time() + _GRACE
            while loans := [loan for intake in intakes for loan in intake.loans]:
                for loan in loans:
                    if loan.interrupt and anyio.current_time() > give_up:
                        loan.interrupt()
                await anyio.sleep(0.002)

    def _nearest(self, holdings: dict[str, Holding]) -> list[Holding]:
        """Its own weights come first, then its domain, and snapshots before other generators' live weights."""
        members, me = self._membership.roster.members, self._membership.me

        def distance(member: MemberRecord) -> tuple[bool, bool, bool]:
            near = me.domain is not None and member.domain == me.domain
            return member.id != me.id, not near, member.team != TRAINER

        alive = {member: distance(members[member]) for member in holdings if member in members}
        least = min(alive.values(), default=None)
        return [holdings[member] for member, away in alive.items() if away == least]

    async def _check(
        self, request: FetchRequest, untried: dict[str, Holding], failures: _Failures
    ) -> tuple[ShardLayout | None, Needs]:
        """Check the destinations against the version's manifest, which any of its holders can describe."""
        wanted = request.target.layout
        while (tier := self._nearest(untried)) and (holding := random.choice(tier)).manifest:
            failures |= await _each([holding], functools.partial(self._describe, request, manifest=True))
            if (manifest := self._layouts.get(holding.manifest)) is None:
                del untried[holding.member]
                continue
            if self._checked is None or self._checked[:2] != (wanted.digest, manifest):
                self._checked = (
                    wanted.digest,
                    manifest,
                    await in_thread(functools.partial(check, wanted, manifest)),
                )
            return self._checked[1:]
        return None, Needs(planner.everything(wanted), {}, {})  # a trainer's own state has no manifest

    async def _plan(
        self, request: FetchRequest, needs: Needs, missing: Missing, tier: list[Holding]
    ) -> _Step:
        roster, wanted = self._membership.roster, request.target.layout
        layouts = {holding.member: self._layouts[holding.digest] for holding in tier}
        first = roster.members.get(tier[0].member) or roster.departed[tier[0].member]

        def plan() -> _Step:
            # Replicas of one layout plan alike, and so can relay to each other.
            made = planner.plan(
                wanted, missing, layouts, cast=first.team == TRAINER, seed=wanted.digest.hex(), needs=needs
            )
            routes = {
                member: Route(uses, layouts[member], request.place, wanted.nbytes)
                for member, uses in made.reads.items()
            }
            return _Step(routes, made.missing)

        self.plans_made += 1
        return await in_thread(plan)

    async def _describe(self, request: FetchRequest, holding: Holding, *, manifest: bool = False) -> None:
        digest = holding.manifest if manifest else holding.digest
        own = request.manifest if manifest else request.own and request.own.layout
        if digest in self._layouts:
            return
        if own and own.digest == digest:
            self._layouts[digest] = own
        elif holding.member == self._membership.me.id:
            raise Refused(CHANGED)
        else:
            source = await self.sources.connect(holding.member, holding.member)
            self._layouts[digest] = await source.describe(digest)

    async def _read(self, request: FetchRequest, step: _Step, fetched: Fetched, holding: Holding) -> None:
        route = step.routes[holding.member]
        if holding.member == self._membership.me.id:
            return fetched.landings.append(await _keep(request.own, route))
        intake = Intake(route, holding.stamp, request.writer, self.received)
        self.intakes[intake.id] = intake
        reading = Reading(
            intake,
            holding,
            self.sources.connect,
            self._membership.recorder,
            strict=request.strict,
            serve=self._serve,
        )
        mapped = None
        try:
            mapped = await (reading.reserve() if request.reserve else reading.run())
        finally:
            arrived = intake.end()
            fetched.landings.append(mapped or arrived)
            self.received.nbytes += route.wanted.nbytes if mapped else 0
        if request.reserve and not mapped:
            fetched.reserved = True
            fetched.landings.append(route.unstaged)
        return None

    def _why(self, missing: Missing, failures: _Failures, *, everyone_answered: bool) -> Exception:
        roster, reasons = self._membership.roster, []
        for member, failure in failures.items():
            if isinstance(failure, BackendUnavailable):
                return failure
            if isinstance(failure, TransportError):
                failure = Failure(Fault.UNAVAILABLE, str(failure))
            reasons.append(f"{roster.label(member)}: {failure.reason}")
            everyone_answered &= failure.fault is Fault.GONE
        published = roster.head.holdings if roster.head else ()
        dead = [roster.fate(holding.member) for holding in published if holding.member not in roster.members]
        name, boxes = next(iter(missing.items()))
        text = "; ".join([f"no live member could supply {name!r} {boxes[0]}", *reasons[:3], *dead[:3]])
        return Refused(Failure(Fault.GONE if everyone_answered else Fault.UNAVAILABLE, text))


async def _each(holdings: list[Holding], work: Callable[[Holding], Awaitable[None]]) -> _Failures:
    """Work with several holders at once, and return what went wrong with each."""
    failed: _Failures = {}
    slots = asyncio.Semaphore(_AT_ONCE)

    async def run(holding: Holding) -> None:
        try:
            async with slots:
                await work(holding)
        except Refused as refusal:
            failed[holding.member] = refusal.failure
            if refusal.failure.fault is Fault.STALE:
                raise
        except TransportError as error:
            failed[holding.member] = error

    await together([functools.partial(run, holding) for holding in holdings], _GRACE)
    return failed


async def _keep(own: Live | None, route: Route) -> Landing:
    """Bytes that this rank has already are staged too, since its new weights may reuse their memory."""
    if own is None or own.layout.digest != route.layout.digest or not own.readable():
        raise Refused(CHANGED)
    await in_thread(lambda: own.copy(route.wanted, route.staged().buffer))
    return route.staged().landing


def _prepare(landings: list[Landing], target: Target) -> None:
    if any(landing.has_checks for landing in landings):
        check_ties(landings, target)
    for landing in landings:
        landing.copies(target)
