"""Counters of inboxes and outboxes."""

from dataclasses import dataclass


@dataclass
class GroupTraffic:
    """What an inbox has had from one group's outboxes. `received` is `taken + refused + waiting`."""

    outboxes: int = 0
    """That are connected now."""
    received: int = 0
    bytes: int = 0
    taken: int = 0
    refused: int = 0
    """For being older than `min_version`."""
    waiting: int = 0
    version: int | None = None
    """Of the last item that arrived."""


@dataclass(frozen=True)
class InboxStatistics:
    """An inbox's counters."""

    name: str
    groups: dict[str, GroupTraffic]

    @property
    def waiting(self) -> int:
        return sum(group.waiting for group in self.groups.values())

    @property
    def refused(self) -> int:
        return sum(group.refused for group in self.groups.values())


@dataclass(frozen=True)
class OutboxStatistics:
    """An outbox's counters."""

    id: str
    inbox: str
    group: str
    connected: bool
    items: int
    bytes: int
    pending: int
    """Items that it keeps, since the inbox's owner has not taken them yet."""
    resent: int
