"""When a group tries again for a version that it has failed to get."""

import math
from dataclasses import dataclass

from .._membership import Holding, Stamp
from .availability import Catalog
from .messages import Fault

_FIRST, _LONGEST = 0.05, 1.0


@dataclass
class _Tries:
    first: float
    count: int = 0
    again: float = 0.0
    exhausted: tuple[Holding, ...] = ()  # holders that have all answered, and do not have all of it


class Retries:
    """When a group tries again after a failed fetch."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._tries: dict[Stamp, _Tries] = {}

    def failing(self, stamp: Stamp) -> bool:
        return stamp in self._tries and self._tries[stamp].count >= 2

    def due(self, stamp: Stamp, catalog: Catalog) -> float:
        """The time of the next try. There is none while only the same exhausted holders could be asked."""
        tries = self._tries.get(stamp)
        if tries is None:
            return -math.inf
        return math.inf if tries.exhausted == catalog.versions[stamp] else tries.again

    def failed(
        self, now: float, stamp: Stamp, fault: Fault, asked: tuple[Holding, ...], catalog: Catalog
    ) -> bool:
        """Whether the trainer should now be told not to count on this group."""
        self._tries = {other: tries for other, tries in self._tries.items() if other in catalog.versions}
        tries = self._tries.setdefault(stamp, _Tries(now))
        tries.count += fault is not Fault.STALE
        tries.again = now + min(_FIRST * (2 ** min(tries.count, 10) + 1) / 2, _LONGEST)
        overdue = now - tries.first > self._patience
        tries.exhausted = asked if overdue and fault is Fault.GONE and self.failing(stamp) else ()
        return self.failing(stamp) and (overdue or not catalog.head_intact)

    def succeeded(self, stamp: Stamp) -> None:
        """Newer versions keep their record, or the group would go back and forth between them and this one."""
        self._tries = {other: tries for other, tries in self._tries.items() if other > stamp}

    def postpone(self, now: float, stamp: Stamp) -> None:
        self._tries[stamp] = _Tries(now, again=now + _LONGEST)
