"""What a member tells its owner and `rl-bridge status`: its counters, and who it has seen go."""

import itertools
import time
from dataclasses import dataclass

import msgspec

from resilience._membership import Cause, Head, MemberRecord, Roster, Stamp

STATUS = "status"
RECENT = 20  # drops


@dataclass(frozen=True)
class PeerStatistics:
    """One open link."""

    peer: str
    backend: str
    sending: bool
    rate: float | None
    """Bytes a second in the last transfer, or None where the snapshot is mapped and nothing is transferred."""


@dataclass(frozen=True)
class OperationStatistics:
    """All the operations of one kind that have ended in one way."""

    kind: str
    outcome: str
    count: int
    seconds: float
    nbytes: int


@dataclass(frozen=True)
class Statistics:
    """Totals count from when the member was entered."""

    version: int | None
    """The last one that this rank has published, or the one that its weights hold."""
    lags: dict[str, int | None]
    """Version numbers behind the newest complete one: of each live group on a publisher, and of this rank on a
    subscriber. None for one that has no version of the present run."""
    connected: bool
    """Whether it is a member, and in touch with the coordinator or etcd."""
    bytes_sent: int
    bytes_fetched: int
    snapshot_bytes: int
    plans_made: int
    peers: tuple[PeerStatistics, ...]
    operations: tuple[OperationStatistics, ...]


def lag(head: Head | None, applied: Stamp | None) -> int | None:
    if head is None or applied is None or applied.run != head.stamp.run:
        return None
    return max(0, head.stamp.version - applied.version)


class Departure(msgspec.Struct):
    """A member that has gone."""

    member: MemberRecord
    seconds_ago: float | None


class MemberReport(msgspec.Struct):
    """A member's answer to `rl-bridge status`."""

    statistics: Statistics
    trouble: str | None
    departures: list[Departure]


class RecentDepartures:
    """The store forgets a member when its lease ends, so the others remember it."""

    def __init__(self) -> None:
        self._gone: dict[str, tuple[MemberRecord, float]] = {}
        self._seen = -1

    def observe(self, roster: Roster) -> None:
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

    def report(self) -> list[Departure]:
        now = time.monotonic()
        return [Departure(member, now - since) for member, since in self._gone.values()]
