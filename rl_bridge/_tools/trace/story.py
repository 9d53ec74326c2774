"""One job as all its dumps tell it together, on one clock."""

import functools
import math
from collections import defaultdict

from msgspec.structs import replace

from resilience._membership import TRAINER, Cause, MemberDump, MemberEvent, Reason, Stamp, is_group
from transport._runtime.recorder import DONE, FAILED

from .actor import PRESENT, Actor, ending, stamp_of


class Story:
    def __init__(self, dumps: list[MemberDump], listed: list[MemberEvent], *, running: bool) -> None:
        self.running = running
        self.end = max((dump.header.now for dump in dumps), default=0.0)
        self.actors: dict[str, Actor] = {}
        self.completed: dict[Stamp, float] = {}
        self.views: dict[str, list[MemberEvent]] = defaultdict(list)  # by team, those that were active
        self.run = 0  # the trainer's latest
        self.setbacks: list[MemberEvent] = []
        for dump in sorted(dumps, key=lambda d: (d.whole, d.header.now)):  # of two copies, the better stays
            owner, start = dump.header.owner, min((e.start for e in dump.events), default=dump.header.now)
            self.actors[owner.id] = Actor(
                owner.id, owner.team or "", owner.rank, owner.world_size, start, dump
            )
        accounts = [(a, a.dump.events) for a in self.actors.values() if a.dump]
        heard: list[tuple[MemberEvent, Actor | None]] = [(e, a) for a, events in accounts for e in events]
        told = [(replace(e, start=self.end, end=self.end), None) for e in listed]
        heard = [*sorted(heard, key=lambda pair: pair[0].start), *told]
        self._read(heard)
        self.teams: dict[str, list[Actor]] = defaultdict(list)
        for actor in sorted(self.actors.values(), key=lambda actor: actor.joined):
            if not actor.duplicate:
                self.teams[actor.team].append(actor)
        self.groups = [team for team in self.teams if is_group(team)]
        self.trainers = self.teams[TRAINER]
        self._credit([event for event, _ in heard])
        self.last_work = max((actor.last_work for actor in self.actors.values()), default=-math.inf)
        for actor, _ in accounts:
            self._believe(actor)

    def cohort(self, team: str) -> tuple[list[Actor], list[int]]:
        """The members that last made up a team, or are about to, and the ranks that it still lacks."""
        members, views = self.teams[team], self.views[team]
        seated = [self.actors[i] for i in views[-1].names if i in self.actors] if views else []
        fresh = [a for a in members if a not in seated and a.rank is not None and a.gone == math.inf]
        if seated and not (fresh and any(a.gone < fresh[-1].joined for a in seated)):
            return seated, []
        ranks = {a.rank: a for a in sorted(members, key=lambda a: a.gone) if a.rank is not None}
        if seated:
            ranks = {rank: a for rank, a in ranks.items() if a.gone > fresh[0].joined}
        size = max(ranks.values(), key=lambda a: a.joined).world_size if ranks else 0
        cohort = [ranks[rank] for rank in sorted(ranks) if rank < size]
        return cohort, [rank for rank in range(min(size, 1 << 16)) if rank not in ranks]

    def excused_from(self, team: str) -> float:
        """When a loss among its ranks, or that of the store, ended its duties."""
        ranks = self.cohort(team)[0]
        times = [a.struck for a in ranks if a.loss not in (None, "symptom")]
        times += [a.gone for a in ranks if a.cause in (Cause.OVERDUE, Cause.EXCLUDED)]
        return min(self.end, self.outage.start if self.outage else math.inf, *times)

    def head(self, until: float) -> Stamp | None:
        return max((stamp for stamp, at in self.completed.items() if at <= until), default=None)

    def elastic(self, team: str) -> bool:
        sizes = {len(view.names) for view in self.views[team]}
        declared = any(a.dump and a.dump.header.owner.elastic for a in self.teams[team])
        return declared or (team != TRAINER and len(sizes) > 1)

    def seat(self, actor: Actor) -> int | None:
        """Its place in the last layout that it was part of."""
        views = [v for v in self.views[actor.team] if actor.id in v.names]
        return views[-1].names.index(actor.id) if views else actor.rank

    @functools.cached_property
    def outage(self) -> MemberEvent | None:
        """The loss of the store, if most of those who stayed never got it back."""
        lasts = [a.last("store") for a in self.actors.values() if a.last_sign > self.end - 2]
        lost = [event for event in lasts if event and event.state == FAILED]
        return min(lost, key=lambda event: event.start) if 2 * len(lost) > len(lasts) else None

    def _read(self, events: list[tuple[MemberEvent, Actor | None]]) -> None:
        views, mourned = set(), set()
        for event, witness in events:
            if event.kind == "member" and event.peer and event.team is not None:
                new = Actor(event.peer, event.team, event.rank, event.world_size or 1, event.start)
                actor = self.actors.setdefault(event.peer, new)
                actor.joined = min(actor.joined, event.start)  # its own dump may have lost its beginning
                if event.state in ("left", "dropped"):
                    mourned.add((witness, actor))
                    if actor.gone == math.inf:
                        actor.gone, actor.why = event.start, event.reason
                elif (witness, actor) in mourned:  # it was the store that had been away
                    actor.gone, actor.why = math.inf, PRESENT
                elif event.state == "joined" and not actor.dump:
                    actor.rank, actor.world_size = new.rank, new.world_size
            elif event.kind == "complete":
                self.completed.setdefault(stamp_of(event), event.start)
            elif event.kind == "view" and witness and (key := (event.epoch, event.names)) not in views:
                views.add(key)
                if witness.team == TRAINER:
                    self.run = max(self.run, event.run or 0)
                if event.state == "active":
                    self.views[witness.team].append(event)
            elif event.kind == "progress" and event.state == FAILED:
                self.setbacks.append(event)

    def _credit(self, events: list[MemberEvent]) -> None:
        """Each has at least what it says itself, what its first rank says, and what the trainer says of its group."""
        said: dict[tuple[str | None, Stamp], float] = {}
        for event in events:
            if event.kind == "report" and event.peer in self.actors:
                self.actors[event.peer].reached.append((event.start, stamp_of(event)))
            elif event.kind == "progress" and event.state == DONE:
                said.setdefault((event.team, stamp_of(event)), event.start)
        said |= {(TRAINER, stamp): at for stamp, at in self.completed.items()}
        for (team, stamp), at in said.items():
            for actor in self.teams[team or TRAINER]:
                if actor.joined <= at < actor.gone + 0.5:
                    actor.reached.append((at, stamp))
        for actor in self.actors.values():
            done = [e for e in actor.events("apply", "publish") if e.state == DONE and e.run]
            actor.reached += [(ending(event), stamp_of(event)) for event in done]

    def _believe(self, actor: Actor) -> None:
        """Its own account of its end comes first: to the others, an exit without a goodbye looks like a crash."""
        if (close := actor.last("close")) and (close.start <= actor.gone or actor.cause == Cause.DIED):
            actor.gone, actor.why = close.start, close.reason
            if close.error:  # its process ended on it, with the member still open
                actor.why = Reason(
                    Cause.ERROR, f"left on an error: {close.error}({close.detail})", close.error
                )
