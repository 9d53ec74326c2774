"""A model of `Subscribing` around the real `Rank`, and of the caller that uses it."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from resilience._agreement import handed_over, must_hand_over
from resilience._agreement.messages import Failure, Fault, Outcome, Phase
from resilience._agreement.rank import Rank
from resilience._membership import transactions
from resilience._membership.records import Holding

from .member import Process
from .record import cells

POLL = "poll"  # any other call is a sync, written as its min_version


@dataclass
class Group:
    """Its ranks run one program: the same answers lead each of them to the same next call, at its own pace."""

    name: str
    size: int
    floor: int | None
    style: str
    calls: dict = field(default_factory=dict)
    discards: dict = field(default_factory=dict)

    def call(self, world, place, version):
        if place not in self.calls:
            choices = {
                "poll": [POLL],
                "sync": [None],
                "min_version": [version, version, version, 0, version + 1, version + 2],
                "mixed": [POLL, POLL, POLL, None, version, version, version + 1],
            }[self.style]
            self.calls[place] = (
                world.random.choice(choices) if not world.calm else POLL if POLL in choices else None
            )
        return self.calls[place]


class Generator(Process):
    def __init__(self, world, me, group):
        super().__init__(world, me)
        self.group = group
        self.rank = Rank(self.me)
        self.follower = self.rank.follower
        self.stamp, self.weights, self.layout = None, {}, None
        self.last_offer = self.declined = None
        self.call = self._calling = None
        self.done = self.warned = False
        self._seat = self._round = self._staged = self._leaving_at = None
        self._answers, self._version, self._offered = [], 0, 0
        self._pace = world.random.uniform(0.05, 0.25)
        self.after(self._pace, self._next_call)

    # Decisions

    def step(self):
        seat = None if self.me.leaving else self.seat
        if seat != self._seat:
            self.warned |= bool(self._seat and seat and not set(self._seat.members) <= set(seat.members))
            self._seat = seat
            self.enter_team(seat if seat and seat.active else None)
            self.rank.enter(self.view)
        wake = self._agree()
        if self._calling and not self.stalled and self._answer():
            wake = self._agree()
        if self._leaving_at and handed_over(self.roster, self.me):
            self.leave()
        return wake

    def _agree(self):
        follower = self.follower
        while self.view:
            self.report(follower.status)
            if order := self.rank.lead(
                self.world.now, self.roster, self.statuses, writing_view=self.writing_view
            ):
                if order.phase is Phase.OFFER and order.round != self._offered and not order.failure:
                    self.world.record.current(self, order.stamp)
                if self.order is None or order.phase is not self.order.phase:
                    self.world.moment(order.phase.name)
                self._offered = order.round if order.phase is Phase.OFFER else 0
                self.announce(order)
            if self.order is None or self.order is follower.order:
                break
            follower.hear(self.order)
        order = follower.order
        self.warned |= order.trouble is not None
        key = (follower.view, order.round) if order.phase is not Phase.IDLE and not order.failure else None
        if self._round != key:
            self._round = self._staged = None
            if key and order.phase is Phase.FETCH:
                self._round = key
                takes = self.world.delay() * 5 * self.slowness
                self.world.busy_until = max(self.world.busy_until, self.world.now + takes)
                self.after(takes, self._fetch, key, order)
        return self.rank.wake

    def may_grow(self):
        return self.rank.may_grow

    def duty(self):
        view, progress = self.rank.view, self.rank.progress
        return transactions.announce(self.roster, self.me.team, view, progress) if view and progress else None

    # Fetching and serving

    def _fetch(self, key, order):
        if self._round != key:
            return
        world, members = self.world, self.view.members
        missing, staged, faults = set(cells(members.index(self.name), len(members))), {}, set()
        for holding in sorted(
            order.holdings, key=lambda h: (h.member != self.name, world.members[h.member].me.team)
        ):
            holder = world.members[holding.member]
            if not missing:
                break
            if (
                holder.name not in self.roster.members
                or holder.backlog is not None
                or not world.reaches(self, holder)
            ):
                faults.add(Fault.UNAVAILABLE)
            elif not missing.isdisjoint(cells(*holding.digest)):
                found = holder.find(holding, order.strict)
                if isinstance(found, Fault):
                    faults.add(found)
                else:
                    staged |= {cell: found[cell] for cell in sorted(missing & found.keys())}
                    missing -= found.keys()
        fault = Fault.STALE if Fault.STALE in faults else max(faults, default=Fault.GONE) if missing else None
        if fault is None and world.chance(0.02):
            fault = world.random.choice([Fault.UNAVAILABLE, Fault.OTHER])
        if fault is None:
            self._staged = staged
            world.record.staged(self, key, order.stamp)
        self.follower.fetched(order.round, None if fault is None else Failure(fault, fault.name))
        self.react()

    def find(self, holding, strict):
        return self.weights if (self.stamp, self.layout) == (holding.stamp, holding.digest) else Fault.GONE

    # The caller

    def _next_call(self):
        if self.me.leaving:
            return
        if not self.admitted:
            self.after(self._pace, self._next_call)
            return
        place = (self.last_offer, len(self._answers))
        self.call, self._calling = self.group.call(self.world, place, self._version), object()
        if self.call != POLL:
            self.follower.ask(self.call)
            if self.world.chance(0.3):
                self.after(self.world.random.choice([0.002, 0.02, 0.3]), self._time_out, self._calling)
        elif self.follower.status.polling and not self.stalled and self.follower.order.phase is Phase.IDLE:
            self._answer()  # as in the real one, this wakes nothing
            return
        self.react()

    def _time_out(self, calling):
        if self._calling is calling:
            self._calling = None
            self.follower.stop_asking()
            self.after(self._pause(), self._next_call)
            self.react()

    def _pause(self):
        if not self.world.calm:
            return self._pace * 2 * self.world.random.random()
        return 0.02 if self.follower.order.phase is Phase.OFFER else 0.4  # one that lags catches up

    def _answer(self):
        follower, world = self.follower, self.world
        if self.call == POLL:
            if follower.held_up:
                return False
            offer = follower.poll()
        elif not (offer := follower.answer()):
            return False
        self._calling = None
        if world.chance(0.05):
            self.after(world.delay() * 3, self._cancelled, offer)
        elif offer and offer.round:
            world.log("offer", self.name, offer, "after", self._answers)
            world.record.answered(self, offer, self._answers)
            self.last_offer, self._answers = (offer.view, offer.round), []
            self._version = offer.stamp.version if offer.stamp else 0
            self.after(world.delay() * 5, self._use, offer)
        else:
            if offer and (offer.stamp != self.stamp or offer.stamp.version < self.call):
                world.record.fail(
                    "lockstep", f"sync({self.call}) gave {offer} to {self.name}, which has {self.stamp}"
                )
            world.record.seen["stays"] += bool(offer)
            self._answers.append(offer and offer.stamp)
            self.after(self._pause(), self._next_call)
        return True

    def _cancelled(self, offer):
        if offer is None or not offer.round or self.follower.open(offer):
            self.follower.take_back()
            self.world.record.seen["calls taken back"] += 1
        else:
            self.last_offer, self._answers = (offer.view, offer.round), []
        self.after(self._pause(), self._next_call)
        self.react()

    def _use(self, offer):
        world, follower, head = self.world, self.follower, self.roster.head
        discard = self.group.discards.setdefault((offer.view, offer.round), world.chance(0.08))
        if not follower.open(offer):
            pass  # GroupChanged
        elif offer.failure or discard or world.chance(0.01) or (head and head.stamp.run > offer.stamp.run):
            self.declined = offer.stamp
            follower.settle(offer, Outcome.DISCARDED)
        elif world.chance(0.04):
            if world.chance(0.5):  # after its first write
                self.stamp = None
                follower.writing()
            follower.settle(offer, Outcome.FAILED, "the hook raised")
            self.warned = True
            world.record.seen["failed applies"] += 1
        else:
            members = self.view.members
            self.stamp, self.weights, self.warned = offer.stamp, self._staged, False
            self.layout = bytes([members.index(self.name), len(members)])
            world.record.applied(self, offer.stamp, self.weights)
            follower.writing()
            follower.settle(offer, Outcome.APPLIED, holding=Holding(self.name, offer.stamp, self.layout))
        world.record.outcome(offer, follower.status.outcome)
        self.done = bool(world.over and offer.failure and offer.failure.fault is Fault.FINISHED)
        if not self.done:
            self.after(self._pause(), self._next_call)
        self.react()

    # A planned exit

    def hand_over(self):
        holding = self.follower.status.holding
        if not (self.connected and must_hand_over(self.roster, self.me, self.view, holding)):
            return self.leave()
        self.me = replace(self.me, leaving=True, handover=holding)
        self._calling, self._leaving_at = None, self.world.now
        self.after(1.5, self.leave)
        return self.react()
