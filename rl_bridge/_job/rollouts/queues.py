"""The items that wait in an inbox: a queue for each outbox, served in turn. No I/O, and safe from any thread."""

import copy
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from .traffic import GroupTraffic


@dataclass(frozen=True, eq=False)
class Item:
    """What one call of `Outbox.put` has sent."""

    tensors: dict[str, torch.Tensor]
    meta: Any
    group: str
    version: int
    """Of the weights that made it."""
    outbox: str
    """The id of the outbox that sent it. With `sequence`, it names the item."""
    sequence: int
    """Its place among that outbox's items, from 0."""


@dataclass(eq=False)
class Origin:
    """One outbox, as an inbox knows it."""

    id: str
    group: str
    traffic: GroupTraffic
    received: int = 0
    settled: int = 0
    connected: bool = False
    items: deque[tuple[Item, int]] = field(default_factory=deque)
    cost: int = 0  # of those
    unreported: int = 0  # the cost of what has been settled since the outbox was last told

    @property
    def label(self) -> str:
        return f"an outbox of group {self.group!r}"


class Queues:
    """The items that wait in an inbox, in one queue for each outbox."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._origins: dict[str, Origin] = {}  # also those that were lost: a frozen one may come back
        self._turns: deque[Origin] = deque()  # those with items
        self._unreported: set[Origin] = set()
        self._groups: dict[str, GroupTraffic] = {}
        self._closed = False

    def __bool__(self) -> bool:
        return bool(self._turns) and not self._closed

    def known(self, outbox: str) -> Origin | None:
        return self._origins.get(outbox)

    def left_behind(self) -> int:
        """The cost of the items whose outboxes are gone."""
        with self._lock:
            return sum(origin.cost for origin in self._turns if not origin.connected)

    def connect(self, outbox: str, group: str, settled: int) -> Origin:
        with self._lock:
            traffic = self._groups.setdefault(group, GroupTraffic())
            origin = self._origins.setdefault(outbox, Origin(outbox, group, traffic))
            origin.received, origin.settled = max(origin.received, settled), max(origin.settled, settled)
            origin.connected = True
            origin.traffic.outboxes += 1
            return origin

    def disconnect(self, origin: Origin, *, for_good: bool) -> None:
        with self._lock:
            origin.connected = False
            origin.traffic.outboxes -= 1
            if for_good:
                del self._origins[origin.id]

    def add(self, origin: Origin, item: Item, nbytes: int, cost: int) -> None:
        traffic = origin.traffic
        with self._lock:
            if not origin.items:
                self._turns.append(origin)
            origin.items.append((item, cost))
            origin.received += 1
            origin.cost += cost
            traffic.received += 1
            traffic.waiting += 1
            traffic.bytes += nbytes
            traffic.version = item.version

    def take(self, min_version: int) -> tuple[Item, Origin] | None:
        """The next item in turn. If it is older than `min_version` it counts as refused, and costs no turn."""
        with self._lock:
            if self._closed or not self._turns:
                return None
            origin = self._turns[0]
            item, cost = origin.items.popleft()
            origin.settled = max(origin.settled, item.sequence + 1)
            origin.cost -= cost
            origin.unreported += cost
            self._unreported.add(origin)
            origin.traffic.waiting -= 1
            if item.version < min_version:
                origin.traffic.refused += 1
            else:
                origin.traffic.taken += 1
            if not origin.items:
                self._turns.popleft()
            elif item.version >= min_version:
                self._turns.rotate(-1)
            return item, origin

    def report(self) -> set[Origin]:
        """The origins whose `settled` has risen since the last call."""
        with self._lock:
            origins, self._unreported = self._unreported, set()
            for origin in origins:
                origin.unreported = 0
            return origins

    def close(self) -> None:
        """After this, `settled` stands still."""
        with self._lock:
            self._closed = True

    def clear(self) -> None:
        with self._lock:
            while self._turns:
                self._turns.pop().items.clear()

    def traffic(self) -> dict[str, GroupTraffic]:
        with self._lock:
            return {group: copy.copy(traffic) for group, traffic in sorted(self._groups.items())}
