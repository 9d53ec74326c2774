"""`rl-bridge verify`: ask both sides for checksums, in rounds, until every part has been compared or none can be."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import anyio
import msgspec

from resilience import LayoutError
from resilience._layout import Needs, ShardLayout, needs
from resilience._membership import TRAINER, TRAINING, MemberRecord, Stamp
from transport import ProtocolError
from transport._runtime import fault_point, in_thread

from ..._job import Observer, decoded, describe, observing
from ..._member import CHECKSUMS, HOLDINGS, LAYOUT, CheckedPart, Checksums, Held, Holdings, Question
from .comparison import Account, Pairing, Result, conclude, pairing

# Of one question, which so stays far below the frame limit, and ends soon after its asker has gone.
_MOST_PARTS, _MOST_ELEMENTS, _MOST_SECONDS = 20_000, 1 << 29, 120.0
_PAUSE = 0.05


def verify(url: str, *, timeout: float = 5.0) -> Result:
    with observing(url, timeout) as (io, observer):
        return io.call_blocking(lambda: _Verifying(observer).run())


@dataclass
class _Order:
    """What one member is asked about one version, and what it says."""

    parts: dict[CheckedPart, None] = field(default_factory=dict)
    sums: dict[CheckedPart, int] = field(default_factory=dict)
    stopped: str | None = None


class _Verifying:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._members: dict[str, MemberRecord] = {}
        self._lost: dict[str, str] = {}  # those that have failed to answer are not asked again
        self._layouts: dict[bytes, ShardLayout] = {}

    async def run(self) -> Result:
        observer = self._observer
        await observer.refresh()
        roster = observer.roster
        self._members = {i: m for i, m in roster.members.items() if not m.team.startswith(TRAINING)}
        trainers = [i for i, member in self._members.items() if member.team == TRAINER]
        seen = [describe(roster, member) for member in self._members.values()]
        accounts = {m.id: Account(m.group, m.rank) for m in seen if m.group and m.state != "spare"}
        reasons = [
            f"group {group!r} lacks ranks"
            for group in sorted({m.group for m in seen if m.group and m.state == "waiting"})
        ]
        reasons += ["members are still returning after an outage of the store"] * roster.settling
        reasons += ["the job has no generators"] * (not accounts)
        if not trainers:
            reasons.append("the job has no trainer")
            for account in accounts.values():
                account.reason = "there is no trainer to compare it with"

        pending, stuck = dict(accounts) if trainers else {}, dict[str, float]()
        while pending:
            advanced = await self._round(pending, trainers)
            now = time.monotonic()
            stuck = {i: stuck.get(i, now) for i in pending if i not in advanced}
            fault_point("verify.stuck", stuck)
            for i in list(pending):
                if i in self._lost:
                    pending.pop(i).reason = self._lost[i]
                elif pending[i].done or now - stuck.get(i, now) > observer.timeout:
                    del pending[i]
            if pending and not advanced:
                await anyio.sleep(_PAUSE)
        ranks = sorted((a.result() for a in accounts.values()), key=lambda r: (r.group, r.rank or 0))
        return conclude(ranks, reasons)

    async def _round(self, accounts: dict[str, Account], trainers: list[str]) -> set[str]:
        """Compare what the ranks hold now, and return those that have got further."""
        holdings = await self._holdings([*accounts, *trainers])
        sources = _sources({i: holdings[i] for i in trainers if i in holdings})
        orders: dict[str, dict[Held, _Order]] = defaultdict(lambda: defaultdict(_Order))
        work: dict[str, tuple[Held, Needs, Pairing]] = {}

        def plan() -> None:
            # Replicas of a rank that are equally far share a plan.
            plans: dict[object, tuple[Needs, Pairing]] = {}
            for i, account in accounts.items():
                if i not in holdings or not holdings[i].versions:
                    account.reason = holdings[i].why_none if i in holdings else account.reason
                    continue
                held = holdings[i].versions[0]
                account.expect(held)
                wanted, theirs = self._layouts[held.digest], sources[held.stamp]
                if (key := (held, id(account.missing))) not in plans:
                    layouts = {holder: self._layouts[h.digest] for holder, h in theirs.items()}
                    needed = needs(wanted, self._layouts[held.manifest])
                    plans[key] = needed, pairing(wanted, needed, account.missing or needed.missing, layouts)
                    for pair in (pair for _, pairs in plans[key][1].pairs for pair in pairs):
                        orders[pair.holder][theirs[pair.holder]].parts[pair.published] = None
                work[i] = held, *plans[key]
                orders[i][held].parts = {p.live: None for _, pairs in plans[key][1].pairs for p in pairs}

        await in_thread(plan)
        async with anyio.create_task_group() as sides:  # apart, so that the trainer is never last in line
            for side in trainers, accounts:
                sides.start_soon(self._collect, {i: orders[i] for i in side if i in orders})

        def compare() -> Iterator[str]:
            for i, (held, needed, paired) in work.items():
                account, ours = accounts[i], orders[i][held]
                theirs = {holder: orders[holder][h] for holder, h in sources[held.stamp].items()}
                sums = {holder: order.sums for holder, order in theirs.items()}
                if account.compare(held, needed.missing, paired, ours.sums, sums):
                    yield i
                account.reason = ours.stopped or self._lacking(held.stamp, theirs, trainers, paired)

        return await in_thread(lambda: set(compare()))

    def _lacking(self, stamp: Stamp, orders: dict[str, _Order], trainers: list[str], paired: Pairing) -> str:
        for i in trainers:
            if why := self._lost.get(i) or (i in orders and orders[i].stopped):
                return f"{self._members[i].label}: {why}"
        head = self._observer.roster.head
        if head and head.stamp.run > stamp.run:
            return f"it holds version {stamp.version} of an earlier run of the trainer"
        part = f" of {next(iter(paired.missing))!r}" if orders and paired.missing else ""
        return f"the trainer no longer has version {stamp.version}{part}"

    async def _holdings(self, ids: list[str]) -> dict[str, Holdings]:
        """What each member holds, as far as its layouts are known."""
        observer = self._observer

        async def ask(member: MemberRecord) -> Holdings:
            holdings = decoded(await observer.ask(member, HOLDINGS), Holdings)
            for digest in {digest for held in holdings.versions for digest in _digests(held)}:
                if digest not in self._layouts and (encoded := await observer.ask(member, LAYOUT, digest)):
                    self._layouts[digest] = await in_thread(lambda: _layout(encoded, digest))  # noqa: B023
            known = [held for held in holdings.versions if _digests(held) <= self._layouts.keys()]
            return Holdings(known, holdings.why_none or "its layout has just changed")

        answers, errors = await observer.each(self._reachable(ids), ask)
        self._lost |= errors
        return answers

    async def _collect(self, orders: dict[str, dict[Held, _Order]]) -> None:
        observer = self._observer

        async def ask(member: MemberRecord) -> None:
            for held, order in orders[member.id].items():
                for parts in _batches(sorted(order.parts, key=lambda part: (part.name, part.box.offset))):
                    question = msgspec.msgpack.encode(Question(held, parts))
                    body = await observer.ask(member, CHECKSUMS, question, work=_MOST_SECONDS)
                    answer = decoded(body, Checksums)
                    order.sums.update(zip(parts, answer.values, strict=False))
                    if answer.stopped:
                        order.stopped = answer.stopped
                        break

        errors = (await observer.each(self._reachable(orders), ask))[1]
        self._lost |= errors

    def _reachable(self, ids: Iterable[str]) -> list[MemberRecord]:
        return [self._members[i] for i in ids if i not in self._lost]


def _digests(held: Held) -> set[bytes]:
    return {held.digest, held.manifest or held.digest}


def _sources(holdings: dict[str, Holdings]) -> dict[Stamp, dict[str, Held]]:
    """The trainer ranks that have each version. One that was published again counts in its last term only."""
    sources: dict[Stamp, dict[str, Held]] = defaultdict(dict)
    terms: dict[Stamp, int] = {}
    everything = [(member, held) for member, answer in holdings.items() for held in answer.versions]
    for member, held in sorted(everything, key=lambda pair: -pair[1].term):
        if terms.setdefault(held.stamp, held.term) == held.term:
            sources[held.stamp][member] = held
    return sources


def _layout(encoded: bytes, digest: bytes) -> ShardLayout:
    try:
        layout = ShardLayout.decode(encoded)
    except LayoutError as error:
        raise ProtocolError(str(error)) from None
    if layout.digest != digest:
        raise ProtocolError("its layout does not match its digest")
    return layout


def _batches(parts: list[CheckedPart]) -> Iterator[list[CheckedPart]]:
    start = elements = 0
    for end, part in enumerate(parts, 1):
        elements += part.box.numel
        if end == len(parts) or end - start == _MOST_PARTS or elements >= _MOST_ELEMENTS:
            yield parts[start:end]
            start, elements = end, 0
