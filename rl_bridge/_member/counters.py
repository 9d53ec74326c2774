"""Counters of a publisher or a subscriber."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from resilience._membership import Head, Stamp

if TYPE_CHECKING:
    from .role import Role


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


@dataclass(frozen=True)
class Counters:
    """The part of `Statistics` that depends on the role."""

    version: int | None
    applied: dict[str, Stamp | None]  # by group
    snapshot_bytes: int = 0
    bytes_fetched: int = 0
    plans_made: int = 0
    sources: tuple[PeerStatistics, ...] = ()


def lag(head: Head | None, applied: Stamp | None) -> int | None:
    if head is None or applied is None or applied.run != head.stamp.run:
        return None
    return max(0, head.stamp.version - applied.version)


def statistics(role: "Role") -> Statistics:
    """Called on any thread, so it copies each collection before it looks inside."""
    membership, serving = role.membership, role.serving
    roster, own = membership.roster, role.counters()
    peers = [PeerStatistics(r.link.control.peer, r.link.name, True, r.rate) for r in list(serving.readers)]
    return Statistics(
        version=own.version,
        lags={group: lag(roster.head, stamp) for group, stamp in own.applied.items()},
        connected=membership.store is not None and not membership.error,
        bytes_sent=serving.bytes_sent,
        bytes_fetched=own.bytes_fetched,
        snapshot_bytes=own.snapshot_bytes,
        plans_made=own.plans_made,
        peers=(*peers, *own.sources),
        operations=tuple(
            OperationStatistics(kind, outcome, total.count, total.seconds, total.bytes)
            for (kind, outcome), total in sorted(membership.recorder.totals.copy().items())
        ),
    )
