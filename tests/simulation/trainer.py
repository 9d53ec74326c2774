"""A model of `Publishing`, around the real `Counter`."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from resilience._agreement.messages import Fault
from resilience._agreement.trainer import Counter, Published
from resilience._membership import transactions
from resilience._membership.records import TRAINER, Stamp

from .member import Process
from .record import Data, cells, crew_of


@dataclass(eq=False)
class Snapshot:
    data: Data
    run: int | None
    term: int | None

    @property
    def stamp(self):
        return None if self.run is None else Stamp(self.run, self.data.version)


class Trainer(Process):
    def __init__(self, world, me):
        super().__init__(world, me)
        self.last = None
        self.closing = self.finished = False
        self._snapshots, self._history, self._queue = [], [], []
        self._seat = self._counter = self._complete = self._crew = None
        self._run = self._term = self._misses = 0

    # The caller's calls, which it makes in order and each when the one before has returned

    def call(self, action, *args):
        self._queue.append((action, args))
        self.after(self.world.delay() * 4, self._next_call)

    def _next_call(self):
        if (
            not self.admitted
            or self.stalled
            or self.roster.members.get(self.name, self.me).reconfigured != self.me.reconfigured
        ):
            return self.after(0.1, self._next_call)
        action, args = self._queue.pop(0)
        action(*args)
        return self.react()

    def publish(self, version):
        me, seat = self.me, self._seat
        broken = seat is not None and not seat.active and seat.spoiled
        if self.finished or (not broken and self.last is not None and version <= self.last):
            return
        self.world.log("publish", self.name, version)
        data = Data(self.name, version, me.rank, me.world_size, me.reconfigured, self._crew)
        snapshot = Snapshot(data, seat and seat.run, seat and seat.term)
        self._snapshots = [s for s in self._snapshots if self._needed(s, broken)]
        if not broken:
            self._snapshots = [s for s in self._snapshots if s.stamp is None or s.stamp != snapshot.stamp]
        self._snapshots.append(snapshot)
        self._history.append(snapshot)
        self.last = version

    def reconfigure(self, rank, world_size):
        self.me = replace(self.me, rank=rank, world_size=world_size, reconfigured=self.me.reconfigured + 1)
        self._snapshots = [s for s in self._snapshots if s.term is not None]
        self._crew = None

    def finish(self):
        self.finished = self.closing = self.last is not None

    def _needed(self, snapshot, broken):
        tally, head = self.order, self.roster.head
        if snapshot is self._complete or snapshot.term is None:
            return True
        if head and snapshot.stamp == head.stamp and (tally is None or tally.complete is None):
            self._complete = snapshot
            return True
        if self._seat is None or snapshot.term != self._term or broken:
            return False
        limits = [] if tally is None else [v for v in (tally.complete, tally.floor) if v is not None]
        return all(snapshot.data.version >= limit for limit in limits)

    # Decisions

    def step(self):
        seat = self.seat
        if seat and seat.reconfigured[seat.seats.index(self.name)] != self.me.reconfigured:
            seat = None
        if seat != self._seat:
            self._enter(seat)
        if seat and seat.active:
            for snapshot in [s for s in self._snapshots if s.term is None]:
                snapshot.run, snapshot.term = seat.run, seat.term
                self._snapshots = [s for s in self._snapshots if s is snapshot or s.stamp != snapshot.stamp]
            current = [s for s in self._snapshots if s.term == seat.term]
            held = tuple((s.data.version, _digest(s.data)) for s in current)
            self.report(Published(held, self.closing, self.finished, self._misses))
            if self._counter:
                self.announce(self._counter.decide(self.world.now, self.statuses))
            if self.order:
                same = (s for s in current if s.data.version == self.order.complete)
                self._complete = next(same, self._complete)
        return self._counter.wake if self._counter else math.inf

    def _enter(self, seat):
        self._seat = seat
        self.enter_team(seat if seat and seat.active else None)
        self._counter = Counter(seat) if self.leading else None
        if seat is None or seat.term != self._term:
            head = self.roster.head
            goes_on = head is not None and head.stamp.run == (seat.run if seat else self._run)
            unplaced = [s.data.version for s in self._snapshots if s.term is None]
            self.last = max(unplaced + ([head.stamp.version] if goes_on else []), default=None)
        if seat:
            self._run, self._term = seat.run, seat.term
        if self.view or seat is None:
            self._crew = seat and crew_of(seat)

    def duty(self):
        if self._counter and self._counter.head:
            return transactions.announce(self.roster, TRAINER, self._seat, self._counter.head)
        return None

    # Serving

    def find(self, holding, strict):
        last = self._snapshots[-1].stamp if self._snapshots else None
        if strict and last and last > holding.stamp and self.view:
            return Fault.STALE
        for snapshot in self._snapshots:
            if snapshot.stamp == holding.stamp and _digest(snapshot.data) == holding.digest:
                return dict.fromkeys(cells(snapshot.data.rank, snapshot.data.size), snapshot.data)
        self._misses += 1
        self.after(0, self.react)
        return Fault.GONE

    def published(self, stamp):
        return next((s.data for s in reversed(self._history) if s.stamp == stamp), None)

    def holds(self, data):
        return any(snapshot.data is data for snapshot in self._snapshots)


def _digest(data):
    return bytes([data.rank, data.size])
