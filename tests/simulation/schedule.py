"""One schedule: a job, a few seconds of faults, and then the calm in which it must settle."""

import math

from resilience._agreement.messages import Phase
from resilience._membership import DIED
from resilience._membership.records import TRAINER, MemberRecord
from resilience._membership.roster import Roster

from .generator import POLL, Generator, Group
from .record import CELLS
from .trainer import Trainer
from .world import LEASE, World

_MOMENTS = ["view", "head", "FETCH", "FENCE", "OFFER"]
_QUIET = 1.5 * LEASE
_LONGEST_SETTLING = 30.0


class Schedule:
    def __init__(self, seed, trace=None):
        self.world = world = World(seed, trace)
        self.random = random = world.random
        self.groups = {}
        for name in "ab"[: random.choice([1, 1, 2])]:
            size = random.choice([1, 2, 2, 3, 3, 4] if not self.groups else [1, 2])
            floor = random.randint(1, max(1, size - 1)) if random.random() < 0.65 else None
            self.groups[name] = Group(
                name, size, floor, random.choice(["poll", "sync", "min_version", "mixed"])
            )
        self.trainers = random.choice([1, 2, 2, 3])
        self.version = 0
        self._lasting = 0.0  # when the last fault ends
        self.slots = {}  # what an orchestrator would keep running: (team, rank) to its process

    def run(self, faults=None):
        world, random = self.world, self.random
        storm = random.uniform(1.0, 4.5)
        for team, rank in self._wanted():
            self._later(random.random() ** 4, self._start, team, rank)
        self._later(0.1, self._train, random.choice([0.15, 0.4, 0.8]))
        kinds = faults or random.sample(_FAULTS, random.randint(1, 5))  # few kinds at a time go deeper
        time = 0.0
        for _ in range(random.randint(1, 8)):
            time = time + world.delay() * 5 if random.random() < 0.4 else random.uniform(0, storm)
            moment = random.choice([None, None, None, *_MOMENTS])
            self._later(min(time, storm), self._at, moment, self._fault, random.choice(kinds))
        world.run(storm)
        world.calm = True
        self._settle()
        self._check()
        if random.random() < 0.8:
            self._repair()
            self._publish_last()
            self._settle()
            self._check(repaired=True)
        return world.record.seen

    def _later(self, delay, action, *args):
        self.world.at(self.world.now + delay, None, action, *args)

    def _at(self, moment, action, *args):
        if moment:
            self.world.ambushes[moment].append((action, *args))
        else:
            action(*args)

    def _hold(self, seconds, undo, *args):
        """A fault that lasts."""
        self._lasting = max(self._lasting, self.world.now + seconds)
        self._later(seconds, undo, *args)

    # The job

    def _wanted(self):
        ranks = [(name, rank) for name, group in self.groups.items() for rank in range(group.size)]
        return [(TRAINER, rank) for rank in range(self.trainers)] + ranks

    def _live(self, team=None):
        return [m for m in self.world.members.values() if m.alive and team in (None, m.me.team)]

    def _start(self, team, rank, *, force=False):
        world, present = self.world, self.slots.get((team, rank))
        if rank is not None and (
            (team, rank) not in self._wanted() or (present and present.alive and not force)
        ):
            return
        if team == TRAINER:
            process = Trainer(world, MemberRecord(world.new_id(), team, rank, self.trainers))
        else:
            group, domain = self.groups[team], self.random.choice([None, "x", "y"])
            me = MemberRecord(
                world.new_id(), team, rank, group.size, domain=domain, min_world_size=group.floor
            )
            process = Generator(world, me, group)
        if rank is not None:
            self.slots[team, rank] = process

    def _train(self, period):
        if not self.world.calm:
            self.version += 1
            for trainer in self._live(TRAINER):
                if not self.world.chance(0.03):
                    trainer.call(trainer.publish, self.version)
            self._later(period * self.random.uniform(0.1, 1.9), self._train, period)

    # Faults

    def _fault(self, kind):
        if live := self._live():
            victim = self.random.choice(live)
            self.world.log("FAULT", kind.__name__, victim.name)
            self.world.record.seen[kind.__name__] += 1
            kind(self, victim)

    def _duration(self):
        return self.random.choice([0.05, 0.4, 1.1, 1.6, 2.5, 3.6]) * self.random.uniform(0.8, 1.2) * LEASE

    def _crash(self, victim):
        victim.exit("was killed")
        if (others := self._live()) and self.random.random() < 0.8:  # otherwise its host went too
            witness = self.random.choice(others)
            witness.after(self.world.delay(), witness.expel, victim.name, DIED)

    def _replace(self, victim, **how):
        delay = self.random.choice([0.0, 0.02, 0.3, 1.2]) * self.random.random()
        self._hold(delay, lambda: self._start(victim.me.team, victim.me.rank, **how))

    def death(self, victim):
        self._crash(victim)

    def restart(self, victim):
        self._crash(victim)
        self._replace(victim)

    def late_replacement(self, victim):
        self._crash(victim)
        rank = self.random.choice([victim.me.rank, None]) if victim.me.min_world_size else victim.me.rank
        moment = self.random.choice(["FETCH", "FENCE", "OFFER"])
        self._hold(self.random.random(), self._at, moment, self._start, victim.me.team, rank)

    def team_restart(self, victim):
        for member in self._live(victim.me.team):
            self._hold(self.world.delay() * 20, self.restart, member)

    def duplicate(self, victim):
        self._replace(victim, force=True)

    def freeze(self, victim):
        victim.freeze()
        self._hold(self._duration(), victim.thaw)
        if self.random.random() < 0.4:
            self.duplicate(victim)

    def spare(self, victim):
        for name, group in self.groups.items():
            if group.floor:
                self._start(name, None)
        if self.random.random() < 0.5:
            self._hold(self.random.random() / 2, self._crash, victim)

    def planned_exit(self, victim):
        victim.after(0, victim.leave if victim.me.team == TRAINER else victim.hand_over)
        if self.random.random() < 0.6:
            self._replace(victim)

    def slowness(self, victim):
        victim.slowness = self.random.choice([4, 12])
        self._hold(self._duration(), setattr, victim, "slowness", 1.0)

    def cuts(self, victim):
        for _ in range(4):
            self._hold(
                self.random.random() / 2, lambda: victim.links and self.random.choice(victim.links).cut()
            )

    def partition(self, victim):
        world, random = self.world, self.random
        left = [victim, *(m for m in self._live() if m is not victim and random.random() < 0.25)]
        others = [m for m in self._live() if m not in left]
        right = random.choice([[world.store], others, [world.store, *others]])
        world.partitions.append(pair := (left, right))
        for link in [link for node in left for link in node.links]:
            if not world.reaches(*link.ends):
                link.cut(silence=LEASE)
        self._hold(self._duration() + LEASE, world.partitions.remove, pair)

    def store_outage(self, victim, *, forget=False):
        store = self.world.store
        store.go_down(forget=forget)
        self._hold(self._duration() / 2, setattr, store, "up", True)

    def store_wipe(self, victim):
        def wipe():
            self.store_outage(victim, forget=True)
            if self.random.random() < 0.6 and (live := self._live()):
                self.random.choice([self.death, self.restart, self.freeze])(self.random.choice(live))

        if self.random.random() < 0.7:  # the view that this causes is lost, or heard by only some
            self._at("view", wipe)
            self.restart(victim)
        else:
            wipe()

    def trainer_restart(self, victim):
        for member in self._live(TRAINER):
            self._hold(self.world.delay() * 10, self._crash, member)
            self.slots.pop((TRAINER, member.me.rank), None)
        self.trainers = self.random.randint(1, 3)
        self.version = self.random.randint(0, self.version)
        for rank in range(self.trainers):
            self._hold(self.random.random() / 2, self._start, TRAINER, rank)

    def reconfigure(self, victim):
        members = [self.slots.pop(slot) for slot in list(self.slots) if slot[0] == TRAINER]
        members = [member for member in members if member.alive]
        self.random.shuffle(members)
        self.trainers = self.random.randint(1, 3)
        for rank, member in enumerate(members):
            if rank < self.trainers:
                self.slots[TRAINER, rank] = member
                member.call(member.reconfigure, rank, self.trainers)
            else:
                member.call(member.leave)
        for rank in range(len(members), self.trainers):
            self._hold(self.random.random() / 4, self._start, TRAINER, rank)

    # The calm

    def _settle(self):
        world = self.world
        limit = world.now + _LONGEST_SETTLING
        world.busy_until = max(world.busy_until, world.now)
        while (end := max(world.busy_until, self._lasting) + _QUIET) > world.now or self._under_way():
            if world.now > limit:
                world.record.fail("settles", "the messages, or an offer, do not end after the faults have")
            world.run(max(end, world.now + 0.25))

    def _under_way(self):
        """A rank whose polls lag behind its peers' catches up without a message."""
        offered = (m.follower.order.phase is Phase.OFFER and not m.done for m in self._live() if m.me.team)
        return self.world.next_alarm < math.inf or any(offered)

    def _repair(self):
        world = self.world
        world.log("REPAIR")
        for member in self._live():
            if member.me.rank is not None and member not in self.slots.values():
                member.leave()
        for _ in range(4):
            missing = [s for s in self._wanted() if not (s in self.slots and self.slots[s].alive)]
            for team, rank in missing:
                self._start(team, rank)
            if missing or world.busy_until > world.now:
                self._settle()

    def _publish_last(self):
        trainers = self._live(TRAINER)
        awaited = [
            call for g in self.groups.values() for call in g.calls.values() if call not in (None, POLL)
        ]
        self.version = max(self.version, *awaited, *(trainer.last or 0 for trainer in trainers)) + 1
        finish = self.random.random() < 0.3
        self.world.over = True
        for trainer in trainers:
            trainer.call(trainer.publish, self.version)
            if finish:
                trainer.call(trainer.finish)

    def _check(self, *, repaired=False):
        world, record = self.world, self.world.record
        roster = Roster()
        roster.apply(world.store.table.contents())
        if roster.members.keys() != {member.name for member in self._live()}:
            record.fail("settles", f"the members are {sorted(roster.members)}, but not just those live")
        newest = roster.head and roster.head.stamp
        if repaired and (newest is None or newest.version != self.version):
            record.fail("settles", f"every rank has published {self.version}, but the newest is {newest}")
        whole = {}
        for name, group in self.groups.items():
            view = roster.views.get(name)
            if view and view.active and (ranks := [m for m in self._live(name) if m.name in view.seats]):
                whole[name] = ranks
                if len(ranks) != len(view.members) or len(ranks) < (group.floor or group.size):
                    record.fail("settles", f"group {name} is active with {len(ranks)} live ranks: {view}")
            if repaired and len(whole.get(name, ())) != group.size:
                record.fail("settles", f"group {name} has a process for each rank, but its view is {view}")
        held = {name: all(_has(m, ranks, newest) for m in ranks) for name, ranks in whole.items()}
        parts = record.versions.get(newest)
        published = parts and all(
            world.members[p.member].alive and world.members[p.member].holds(p) for p in parts
        )
        for name, ranks in whole.items():
            serving = [m for m in ranks if m.layout]
            if len({m.stamp for m in serving}) > 1 and not all(m.warned for m in serving if m.stamp):
                record.fail("lockstep", f"group {name} mixes {[m.stamp for m in serving]}, and is not told")
            unwanted = any(
                m.declined == newest or (m.call not in (None, POLL) and newest and m.call > newest.version)
                for m in ranks
            )
            if not held[name] and (repaired or ((published or any(held.values())) and not unwanted)):
                record.fail("settles", f"group {name} has {[m.stamp for m in ranks]}, and not {newest}")
            known = roster.progress.get(name)
            if held[name] and known and known.applied not in (None, newest) and not known.setback:
                record.fail("settles", f"group {name} has {newest}, but the job is told {known.applied}")
            record.seen["groups settled"] += held[name]


def _has(member, ranks, stamp):
    return stamp is not None and member.stamp == stamp and len(member.weights) * len(ranks) == CELLS


_FAULTS = [
    *(Schedule.death, Schedule.restart, Schedule.team_restart, Schedule.duplicate, Schedule.freeze),
    *(Schedule.spare, Schedule.planned_exit, Schedule.slowness, Schedule.cuts, Schedule.partition),
    *(Schedule.store_outage, Schedule.store_wipe, Schedule.trainer_restart, Schedule.reconfigure),
    Schedule.late_replacement,
]
