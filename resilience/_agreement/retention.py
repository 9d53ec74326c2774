"""Which snapshots a trainer rank must keep, and which version numbers it may publish next."""

from collections.abc import Sequence
from typing import Protocol

from .._membership import TRAINER, Head, Roster, Stamp, View
from .trainer import Tally


class Retained(Protocol):
    """A snapshot. Its stamp and term are None until its rank has a seat."""

    version: int
    stamp: Stamp | None
    term: int | None


class Retention:
    """One trainer rank's rules. It is told of each new view and tally, and does no I/O."""

    def __init__(self) -> None:
        self.view: View | None = None
        self.run = self.term = 0
        self.last: int | None = None  # the next version must be above this
        self.complete: Retained | None = None  # its part of the newest complete version

    @property
    def broken(self) -> bool:
        """Whether what this rank publishes now can never be part of a version."""
        return self.view is not None and not self.view.active and self.view.spoiled

    def stale(self, version: int) -> bool:
        return self.last is not None and version <= self.last

    def enter(self, view: View | None, head: Head | None, snapshots: Sequence[Retained]) -> None:
        self.view = view
        if view is None or view.term != self.term:
            goes_on = head is not None and head.stamp.run == (view.run if view else self.run)
            floor = [head.stamp.version] if head and goes_on else []
            self.last = max([s.version for s in snapshots if s.term is None] + floor, default=None)
        if view:
            self.run, self.term = view.run, view.term

    def hear(self, tally: Tally, snapshots: Sequence[Retained]) -> None:
        same = (s for s in snapshots if (s.term, s.version) == (self.term, tally.complete))
        self.complete = next(same, self.complete)

    def needed(self, snapshot: Retained, roster: Roster, tally: Tally | None, *, cut_off: bool) -> bool:
        if snapshot is self.complete:
            return True
        if roster.head and snapshot.stamp == roster.head.stamp and (tally is None or tally.complete is None):
            self.complete = snapshot  # its view ended before this rank was told
            return True
        if snapshot.term is None:
            stored = roster.views.get(TRAINER)
            return self.view is not None or not (stored and stored.active)
        if self.view is None or snapshot.term != self.term or self.broken or cut_off:
            return False
        limits = [] if tally is None else [v for v in (tally.complete, tally.floor) if v is not None]
        return all(snapshot.version >= limit for limit in limits)

    def supersedes(self, stamp: Stamp, snapshots: Sequence[Retained]) -> bool:
        """Whether a reader that wants only the newest version should give this one up."""
        newest = snapshots[-1].stamp if snapshots else None
        return newest is not None and newest > stamp and not self.broken


def replaces(new: Retained, old: Retained) -> bool:
    """Whether `old` is an incomplete version of an earlier term, which is now published again."""
    return old is not new and old.stamp is not None and old.stamp == new.stamp
