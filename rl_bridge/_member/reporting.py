"""A member's side of `rl-bridge status`: its counters, and who it has seen go."""

import dataclasses
import itertools
import time
from typing import TYPE_CHECKING

import msgspec

from resilience._membership import Cause, MemberRecord

from .counters import Statistics, statistics

if TYPE_CHECKING:
    from .role import Role

STATUS = "status"
RECENT = 20  # drops


class Departure(msgspec.Struct):
    """A member that has gone."""

    member: MemberRecord
    seconds_ago: float | None


class MemberReport(msgspec.Struct):
    """A member's answer to `rl-bridge status`."""

    statistics: Statistics
    trouble: str | None
    departures: list[Departure]


class Reporter:
    """The store forgets a member when its lease ends, so the others remember it."""

    def __init__(self, role: "Role") -> None:
        self._role = role
        self._gone: dict[str, tuple[MemberRecord, float]] = {}
        self._seen = -1
        role.membership.topics[STATUS] = self._report

    def observe(self) -> None:
        roster = self._role.membership.roster
        if self._seen == roster.structure or roster.settling:  # then the absent may only be late
            return
        self._seen, now = roster.structure, time.monotonic()
        latest = list(itertools.islice(reversed(roster.departed.values()), 2 * RECENT))
        # Clean exits are kept too, since a member that was away then takes them for drops. They push out no drop.
        older = [m for m, _ in self._gone.values() if m.cause != Cause.LEFT and m.id not in roster.members]
        gone = {m.id: m for m in latest} | {m.id: roster.departed.get(m.id, m) for m in older}
        times = {i: self._gone[i][1] if i in self._gone else now for i in gone}
        order = sorted(gone.values(), key=lambda m: -times[m.id])
        drops = [m for m in order if m.cause != Cause.LEFT][: 2 * RECENT]
        self._gone = {m.id: (m, times[m.id]) for m in drops + [m for m in order if m.cause == Cause.LEFT]}

    async def _report(self, _: bytes) -> bytes:
        role, now = self._role, time.monotonic()
        counters = dataclasses.replace(statistics(role), lags={}, operations=())  # the roster has the lags
        departures = [Departure(member, now - since) for member, since in self._gone.values()]
        return msgspec.msgpack.encode(MemberReport(counters, role.trouble, departures))
