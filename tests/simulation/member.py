"""A model of `Membership`, `Session` and `Team`: it carries the real decisions over the simulated network."""

import math

from msgspec.structs import replace

from resilience._membership import DIED, LEFT, Cause, Reason, formation, transactions
from resilience._membership.records import MEMBER, VIEW
from resilience._membership.roster import Roster
from resilience._membership.summary import Summariser

from .world import LEASE, Link, Node

_PATIENCE = 3 * LEASE


class Process(Node):
    def __init__(self, world, me):
        super().__init__(world, me.id)
        self.me = replace(me, lease=LEASE)
        self.roster = Roster()
        self.wake = math.inf
        self.admitted = self.writing_view = self.stalled = False
        self.expelling = {}
        self.newest_run = 0
        self._settling_since = None
        self._store = self._entering = None  # its connection, and its roster until it has a record there
        self._lease = self._frozen_at = 0
        self._registered = self._writing = False
        self._reformed = self._summarising = self._summariser = None
        self.view = self.order = self._status = self._leader = self._stuck_at = None
        self.statuses, self._joins = {}, {}
        world.members[me.id] = self
        world.log("start", me.id, me.label, "of", me.world_size)
        self.after(world.delay(), self._connect)

    # What a role supplies

    def step(self):
        raise NotImplementedError

    def duty(self):
        raise NotImplementedError

    def may_grow(self):
        return True

    def react(self):
        if not self.alive:
            return
        wake = self.step()
        if wake != self.wake and wake < math.inf:
            self.world.at(max(wake, self.world.now), self, self._alarm, wake)
        self.wake = wake
        self._keep_books()

    def _alarm(self, wake):
        if wake == self.wake:
            self.wake = math.inf
            self.react()

    # The store

    @property
    def connected(self):
        return self._store is not None and self._entering is None and self.name in self.roster.members

    @property
    def seat(self):
        view = self.roster.views.get(self.me.team)
        return view if view and self.name in view.seats else None

    def _connect(self):
        store = self.world.store
        if store.up and self.world.reaches(self, store):
            self._entering = Roster()
            self._entering.departed = dict(self.roster.departed)
            self._store = store.watch(self)
        else:
            self.after(LEASE / 8, self._connect)

    def on_changes(self, link, changes):
        if self._entering:
            self._entering.apply(changes)
            return self._enter_store()
        self.roster.apply(changes)
        if self.name in self.roster.members:
            return self._heard()
        if MEMBER + self.name in self.roster.records:
            return self.exit("was dropped")
        return link.cut()

    def _enter_store(self):
        roster, store = self._entering, self.world.store
        if self.name in roster.members:
            self.roster, self._entering = roster, None
            self._registered, self.stalled, self._reformed = True, False, None
            self._heard()
        elif not self._writing:
            if self._registered:
                if why := transactions.verdict(self.roster, roster, self.me, stalled=self.stalled):
                    return self.exit(why.text)
                self.me = replace(self.me, settling=True)
                self.after(LEASE, self._settled, self._store)
                self._settling_since = self._store
            self._lease = store.table.grant(LEASE, store.clock)
            self._commit(transactions.restore(self.roster, roster, self.me, self._lease))
        return None

    def _settled(self, since):
        if since is self._settling_since:
            self.me = replace(self.me, settling=False)
            self._keep_books()

    def _heard(self):
        if self.roster.head:
            self.newest_run = max(self.newest_run, self.roster.head.stamp.run)
        if not self.admitted:
            if clash := formation.conflicts(self.roster, self.me.team).get(self.name):
                other = self.world.members[clash[0].id]
                if not other.alive:
                    self.expelling[other.name] = DIED
                elif other.backlog is None and self.world.reaches(self, other):
                    return self.leave(Reason(Cause.DUPLICATE, clash[1]))
            else:
                self.admitted = True
        return self.react()

    def on_quiet(self, link, records):
        self.roster.learn(records)
        self.react()

    def on_reply(self, link, quiet):
        self._writing = False
        self.roster.learn(quiet)
        if self._entering:
            self._enter_store()
        elif self.writing_view:
            self.writing_view = False
            self.react()
        else:
            self._keep_books()

    def _commit(self, txn):
        self._writing = True
        self._store.send(self.world.store, self.world.store.commit, txn)

    def _keep_books(self):
        if self.alive and self.connected and not self._writing and (txn := self._next_duty()):
            self.writing_view = VIEW + self.me.team in txn.writes
            self._commit(txn)

    def _next_duty(self):
        roster = self.roster
        for member, reason in self.expelling.items():
            if txn := transactions.expel(roster, [member], reason):
                return txn
        self.expelling.clear()
        if not self.admitted:
            return None
        if roster.members[self.name] != self.me:
            return transactions.register(roster, self.me, self._lease)
        if txn := self.duty():
            return txn
        tidies, run = roster.first == self.name, roster.head and roster.head.stamp.run
        state = roster.structure_of(self.me.team), run, self.may_grow(), tidies and roster.structure
        if self._reformed != state:
            txn = transactions.reform(
                roster, self.me, self.world.new_id(), 1000 + self.world.now, may_grow=self.may_grow()
            )
            if txn := txn or transactions.tidy(roster, self.me):
                return txn
            self._reformed = state
        return self._summary() if roster.first == self.name else None

    def _summary(self):
        if self._summarising is not self._store:
            self._summarising, self._summariser = self._store, Summariser()
            self._store.send(self.world.store, self.world.store.watch_quiet)
        wake = self._summariser.wake
        txn = self._summariser.decide(self.roster, self.world.now)
        if wake != self._summariser.wake < math.inf:
            self.world.at(self._summariser.wake, self, self._keep_books)
        return txn

    def expel(self, member, reason):
        self.expelling[member] = reason
        self._keep_books()

    def renew(self):
        store = self.world.store
        if self.backlog is None and store.table.renew(self._lease, store.clock) and self.stalled:
            self.stalled = False
            self.after(0, self.react)

    def freeze(self):
        if self.backlog is None:
            self._frozen_at = self.world.now
        super().freeze()

    def thaw(self):
        self.stalled |= self.backlog is not None and self.world.now - self._frozen_at > 0.7 * LEASE
        super().thaw()

    def leave(self, reason=LEFT):
        """Say goodbye if the store is there."""
        if (
            self.connected
            and self._store.open
            and (txn := transactions.expel(self.roster, [self.name], reason))
        ):
            self.world.store.commit(self._store, txn)
        self.exit(reason.text)

    def exit(self, why):
        self.world.log("exit", self.name, why)
        self.die()

    def lost(self, link):
        if link is self._store:
            self._store = self._entering = None
            self._writing = self.writing_view = False
            self.after(self.world.delay(), self._connect)
            self.react()
        elif link is self._leader:
            self._leader = None
            self.after(0.02, self._dial, self.view)

    # The team

    @property
    def leading(self):
        return self.view is not None and self.view.members[0] == self.name

    def enter_team(self, view):
        old, self._leader = self._leader, None
        self.view, self.order, self._status, self._stuck_at, self.statuses = view, None, None, None, {}
        if old:
            old.cut()
        if self.leading:
            self.statuses = {m: s for m, (_, wanted, s) in self._joins.items() if wanted == view.id and s}
        elif view:
            self._dial(view)

    def _dial(self, view):
        if view is not self.view:
            return
        leader, now = self.world.members[view.members[0]], self.world.now
        if self.world.reaches(self, leader):
            self._leader, self._stuck_at = Link(self, leader), None
            self._leader.send(leader, leader.on_join, view.id, self._status)
            return
        self._stuck_at = (self._stuck_at or now) if self.connected and not self.roster.settling else None
        if self._stuck_at and now - self._stuck_at > _PATIENCE:
            self.expel(self.name, Reason(Cause.CUT_OFF, "was cut off from its first rank"))
        self.after(0.25, self._dial, view)

    def on_join(self, link, view_id, status):
        follower = link.ends[0]
        self._joins[follower.name] = (link, view_id, None)
        if self.order and self.view.id == view_id:
            link.send(follower, follower.on_order, self.order)
        if status:
            self.on_status(link, status)

    def on_status(self, link, status):
        member = link.ends[0].name
        current, view_id, _ = self._joins[member]
        if current is link:
            self._joins[member] = (link, view_id, status)
            if self.view and self.view.id == view_id:
                self.statuses[member] = status
                self.react()

    def on_order(self, link, order):
        self.order = order
        self.react()

    def report(self, status):
        if status != self._status:
            self._status = status
            if self.leading:
                self.statuses[self.name] = status
            elif link := self._leader:
                link.send(link.ends[1], link.ends[1].on_status, status)

    def announce(self, order):
        if order != self.order:
            self.order = order
            self.world.log("order", self.name, order)
            for link, view_id, _ in self._joins.values():
                if view_id == self.view.id:
                    link.send(link.ends[0], link.ends[0].on_order, order)
