"""A model of `Publishing`, around the real `Counter` and `Retention`."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from resilience._agreement import Retention, replaces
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
    def version(self):
        return self.data.version

    @property
    def stamp(self):
        return None if self.run is None else Stamp(self.run, self.data.version)


class Trainer(Process):
    def __init__(self, world, me):
        super().__init__(world, me)
        self._retention = Retention()
        self.closing = self.finished = False
        self._snapshots, self._history, self._queue = [], [], []
        self._seat = self._counter = self._crew = None
        self._misses = 0

    @property
    def last(self):
        return self._retention.last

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
        retention = self._retention
        if self.finished or (not retention.broken and retention.stale(version)):
            return
        self.world.log("publish", self.name, version)
        data = Data(self.name, version, me.rank, me.world_size, me.reconfigured, self._crew)
        snapshot = Snapshot(data, seat and seat.run, seat and seat.term)
        self._snapshots = [
            s for s in self._snapshots if retention.needed(s, self.roster, self.order, cut_off=False)
        ]
        if not retention.broken:
            self._snapshots = [s for s in self._snapshots if not replaces(snapshot, s)]
        self._snapshots.append(snapshot)
        self._history.append(snapshot)
        retention.last = version

    def reconfigure(self, rank, world_size):
        self.me = replace(self.me, rank=rank, world_size=world_size, reconfigured=self.me.reconfigured + 1)
        self._snapshots = [s for s in self._snapshots if s.term is not None]
        self._crew = None

    def finish(self):
        self.finished = self.closing = self.last is not None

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
                self._snapshots = [s for s in self._snapshots if not replaces(snapshot, s)]
            current = [s for s in self._snapshots if s.term == seat.term]
            held = tuple((s.data.version, _digest(s.data)) for s in current)
            self.report(Published(held, self.closing, self.finished, self._misses))
            if self._counter:
                self.announce(self._counter.decide(self.world.now, self.statuses))
            if self.order:
                self._retention.hear(self.order, self._snapshots)
        return self._counter.wake if self._counter else math.inf

    def _enter(self, seat):
        self._seat = seat
        self.enter_team(seat if seat and seat.active else None)
        self._counter = Counter(seat) if self.leading else None
        self._retention.enter(seat, self.roster.head, self._snapshots)
        if self.view or seat is None:
            self._crew = seat and crew_of(seat)

    def duty(self):
        if self._counter and self._counter.head:
            return transactions.announce(self.roster, TRAINER, self._seat, self._counter.head)
        return None

    # Serving

    def find(self, holding, strict):
        if strict and self._retention.supersedes(holding.stamp, self._snapshots):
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
