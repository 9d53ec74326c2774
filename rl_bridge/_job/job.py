"""An orchestrator's view of a job: its members, their changes, and the means to drop one."""

import contextlib
import math
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from resilience._membership import (
    MEETING,
    MEMBER,
    TRAINER,
    Cause,
    Reason,
    Roster,
    View,
    formation,
    is_group,
    ranked,
    records,
    team_name,
)
from resilience._membership.store import Put, Store, Txn, check_url
from transport import Closed
from transport._link import job_token
from transport._runtime import within

from .._member import AsyncObject, Core, Front, check_label, seconds, whole_number
from .observer import Observer
from .text import plain

_MARK = f"{MEETING}observer/"
RoleName = Literal["trainer", "generator", "replica"]


@dataclass(frozen=True)
class Member:
    """A publisher, a subscriber, or a training rank of `resilience.ntp`."""

    id: str
    group: str | None
    """None for a publisher, and "replica N" for a training rank."""
    rank: int | None
    """In its group's present numbering. None for a spare."""
    world_size: int
    state: Literal["active", "waiting", "spare", "leaving"]
    """`waiting` while its group, or the trainer, lacks ranks."""
    epoch: int | None
    version: int | None
    """The last one that its whole group has applied, or that every trainer rank has published."""
    address: str
    domain: str | None
    role: RoleName


@dataclass(frozen=True)
class Change:
    """A member has joined or gone, or a group has a new epoch."""

    kind: Literal["joined", "left", "dropped", "regrouped"]
    group: str | None
    member: Member | None
    """None for `regrouped`."""
    epoch: int | None
    """The group's epoch when this was seen."""
    reason: str


def describe(roster: Roster, member: records.MemberRecord) -> Member:
    view, progress, head = roster.views.get(member.team), roster.progress.get(member.team), roster.head
    stamp = (head and head.stamp) if member.team == TRAINER else (progress and progress.applied)
    role: RoleName = (
        "trainer" if member.team == TRAINER else "generator" if is_group(member.team) else "replica"
    )
    rank, size = member.rank, member.world_size
    state: Literal["active", "waiting", "spare", "leaving"] = "waiting"
    if view and view.active and member.id in view.seats:
        order = ranked(view.seats) if role == "replica" else view.members
        rank, size, state = order.index(member.id), len(order), "active"
    elif member.leaving:
        state = "leaving"
    elif rank is None or (view and view.active):
        rank, state = None, "spare"
    version = stamp.version if isinstance(stamp, records.Stamp) else None
    group, epoch = team_name(member.team), view.epoch if view else None
    return Member(member.id, group, rank, size, state, epoch, version, member.address, member.domain, role)


class _Watching(Observer, Core):
    """The part of a `Job` that lives on the I/O thread."""

    def __init__(self, url: str, token: bytes, timeout: float | None) -> None:
        super().__init__(url, token, math.inf if timeout is None else timeout)
        self.watches: weakref.WeakSet[Changes] = weakref.WeakSet()
        self.on_change = self._compare
        self._known: dict[str, tuple[Member, records.MemberRecord]] = {}
        self._views: dict[str, View] = {}
        self._compared: int | None = None
        # A restarted coordinator is empty until the members come back, which says nothing about them.
        self._missing: set[str] = set()
        self._due = 0.0
        self._newcomer = True  # it has not seen the job whole, so it cannot tell who is missing

    async def open(self) -> None:
        await super().open()
        self.tasks.start(self._keep_time)

    async def aclose(self, cause: BaseException | None = None) -> None:
        self.fail(Closed("this job is closed"))
        await super().aclose()

    async def enter(self, store: Store, roster: Roster) -> None:
        self._missing, self._compared = set(self._known), None
        longest = max((record.lease for _, record in self._known.values()), default=0.0)
        self._due = time.monotonic() + 1.5 * longest

    async def members(self) -> list[Member]:
        return await within(self.timeout, self._members, self._late)

    async def exclude(self, group: str | None, rank: int | None, reason: Reason) -> list[Member]:
        async def work() -> list[Member]:
            chosen = _choose(await self._members(), group, rank)
            if len({member.role for member in chosen}) > 1:
                raise LookupError(
                    f"{group!r} is both a training replica and a generator group; rename the group"
                )
            while any(member.id in self._known for member in chosen):  # the store may restart meanwhile
                await self.try_to_expel([member.id for member in chosen], reason, bar=True)
                await self._certain()
            return chosen

        return await within(self.timeout, work, self._late)

    async def _members(self) -> list[Member]:
        # A write comes back through the watch only after everything that was written before it.
        await self.write(lambda: Txn({_MARK: Put(b"")}))
        await self.write(lambda: Txn({_MARK: None}))
        await self._certain()
        while not await self.inquire():
            await self.changed.wait(0.1)
            await self._certain()
        found = [describe(self.roster, record) for _, record in self._known.values()]
        return sorted(
            found, key=lambda m: (m.role == "generator", m.group or "", m.rank is None, m.rank or 0)
        )

    async def _certain(self) -> None:
        while (
            not (store := self.store)
            or self._missing
            or self._newcomer
            or any(store.overdue(self.roster.records[MEMBER + i].lease) for i in self._known)
        ):
            self.check()
            await self.changed.wait(0.1)

    def _late(self) -> str:
        if self.store:
            return f"{self.url} does not answer, or members are still returning after its outage"
        return super()._late()

    async def _keep_time(self) -> None:
        while True:
            await self.changed.until(lambda: self._missing and self.store)
            await self.changed.wait(max(self._due - time.monotonic(), 0.1))
            if self.store:
                self._compare()

    def _compare(self) -> None:
        roster = self.roster
        if self.error or (self._compared == roster.structure and not self._missing):
            return
        self._compared = roster.structure
        self._newcomer &= roster.settling
        waiting = roster.settling or time.monotonic() < self._due
        self._missing = {i for i in self._missing if waiting and MEMBER + i not in roster.records}
        changes = [*self._departures(), *self._arrivals(), *self._regroupings()]
        for watch in list(self.watches):
            watch._pending.extend(changes)
        if changes:
            self.changed.notify()

    def _departures(self) -> Iterator[Change]:
        roster = self.roster
        for member_id in [i for i in self._known if i not in roster.members and i not in self._missing]:
            member, record = self._known.pop(member_id)
            why = roster.why_gone(member_id)
            kind: Literal["left", "dropped"] = "left" if why.cause == Cause.LEFT else "dropped"
            yield Change(kind, member.group, member, member.epoch, f"{record.label} {why.text}")

    def _arrivals(self) -> Iterator[Change]:
        for team, present in self.roster.teams.items():
            # A duplicate rank has a record for a moment, until it finds that it may not join.
            refused = formation.conflicts(self.roster, team) if present.keys() - self._known.keys() else {}
            for record in present.values():
                new = record.id not in self._known
                if new and record.id in refused:
                    continue
                self._known[record.id] = (member := describe(self.roster, record)), record
                if new and (record.returns or not record.settling):
                    yield Change("joined", member.group, member, member.epoch, f"{record.label} has joined")

    def _regroupings(self) -> Iterator[Change]:
        roster = self.roster
        for team, view in roster.views.items():
            old = self._views.get(team)
            if old and old.origin == view.origin and old.epoch >= view.epoch:
                continue
            self._views[team] = view
            if old or not any(member.settling for member in roster.teams.get(team, {}).values()):
                yield Change("regrouped", team_name(team), None, view.epoch, view.reason)
        if not self._missing:
            self._views = {team: view for team, view in self._views.items() if team in roster.views}


def _choose(members: list[Member], group: str | None, rank: int | None) -> list[Member]:
    name = "the trainer" if group is None else f"group {group!r}"
    team = [member for member in members if member.group == group]
    if not team:
        groups = sorted({member.group for member in members if member.group})
        raise LookupError(f"{name} has no live member; the groups are {groups}")
    if rank is None:
        return team
    seated = [member for member in team if member.state == "active"] or team
    if chosen := [member for member in seated if member.rank == rank]:
        return chosen
    ranks = [member.rank for member in seated if member.rank is not None]
    raise LookupError(f"{name} has no rank {rank}; its ranks are {ranks}")


class Changes:
    """The changes since `Job.watch` was called, as an async iterator that ends when the job is closed."""

    def __init__(self, front: Front[_Watching]) -> None:
        self._front, self._core = front, front.core
        self._pending: deque[Change] = deque()
        front.soon(self._core.watches.add, self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change:
        if change := await self._next():
            return change
        raise StopAsyncIteration

    async def _next(self) -> Change | None:
        async def arrival() -> None:
            await self._core.changed.until(lambda: self._pending or self._core.error)
            if not self._pending:
                self._core.check()

        with contextlib.suppress(Closed):
            await self._front.call(arrival)
        return self._pending.popleft() if self._pending else None


class Job(AsyncObject[_Watching]):
    """Looks at a job without joining it."""

    def __init__(self, url: str, *, token: str | bytes | None = None, timeout: float | None = 10.0) -> None:
        check_url(url)
        secret, timeout = job_token(token), seconds("timeout", timeout)
        self._front = Front("job", lambda: _Watching(url, secret, timeout))

    async def members(self) -> list[Member]:
        """The trainer's ranks, then each training replica's, and then each group's."""
        return await self._front.call(self._front.core.members)

    def watch(self) -> Changes:
        return Changes(self._front)

    async def exclude(self, group: str | None, rank: int | None = None, *, reason: str = "") -> list[Member]:
        """Drop one rank of a group, or all of them, and return them. `group=None` is the trainer."""
        core = self._front.core
        check_label("group", group)
        rank = None if rank is None else whole_number("rank", rank)
        if not isinstance(reason, str):
            raise TypeError(f"reason must be a string, not {reason!r}")
        why = Reason(Cause.EXCLUDED, f"was excluded: {plain(reason)[:500]}" if reason else "was excluded")
        return await self._front.call(lambda: core.exclude(group, rank, why))
