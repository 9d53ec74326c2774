"""Who trains together next, and from which state. Every rank comes to the same answer from the same records.

A rank that stops to regroup posts its `Standing` in a new *round*. When all have posted in one round and expect
the same, they fetch what they lack, post that they are ready, and train until one of them posts again.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import xxhash

from .._membership import TRAINING, VIEW, MemberRecord, Roster, Stamp, Standing, ranked
from ._units import FusedSplit, Seat, merged

Seating = dict[int, tuple[str, ...]]  # the members of each replica that takes part, by rank


@dataclass(frozen=True)
class Epoch:
    """A set of ranks that train together, and the state that they start from."""

    round: int
    meeting: bytes
    view_id: str  # the view among whose keys its process groups meet
    seating: Seating
    stamp: Stamp  # of the state that it begins with
    initial: bool  # that state is yet to be built, by the first replica
    holders: dict[Seat, list[MemberRecord]]
    loss: float

    @property
    def scope(self) -> str:
        """Of its keys."""
        return f"{self.round}-{self.meeting.hex()}/"

    @property
    def degrees(self) -> dict[int, int]:
        return {replica: len(members) for replica, members in self.seating.items()}

    @property
    def members(self) -> list[str]:
        return [member for members in self.seating.values() for member in members]


def loss_of(standing: Standing) -> float:
    return math.nan if standing.loss is None else standing.loss


def seating(roster: Roster, replicas: int) -> Seating:
    """A view stays active if all its members die at once, since nobody is left to write the next."""
    views = {replica: roster.views.get(f"{TRAINING}{replica}") for replica in range(replicas)}
    return {
        replica: ranked(view.seats)
        for replica, view in views.items()
        if view and view.active and any(m in roster.members or roster.awaited(m) for m in view.members)
    }


class Scene:
    """The training ranks' records at one moment."""

    def __init__(self, roster: Roster, degrees: Sequence[int], setup: bytes, *, started: bool) -> None:
        self._roster, self._degrees = roster, degrees
        self.standings = {
            member.id: member.standing
            for member in roster.members.values()
            if member.standing and member.standing.setup == setup
        }
        self.staying = {i: s for i, s in self.standings.items() if not roster.members[i].leaving}
        self.seating = seating(roster, len(degrees))
        self.round = max((s.round for s in self.standings.values()), default=0)
        ready = Counter((s.round, s.meeting, s.ready) for s in self.standings.values() if s.ready)
        self.running = max((key[0] for key, count in ready.items() if count == key[2]), default=0)
        """The latest round whose ranks have all become ready, as far as their records still show."""
        self.started = started or bool(self.running) or any(s.started for s in self.standings.values())
        stamps = [s.applied for s in self.standings.values() if s.applied and self.started]
        self.newest = max(stamps, default=None)
        keys = [f"{VIEW}{TRAINING}{replica}" for replica in self.seating]
        views = [roster.views[key.removeprefix(VIEW)].id for key in sorted(keys, key=roster.revision_of)]
        self._view_id = views[-1] if views else ""  # the likeliest to end soon, and take its keys with it
        self.meeting = xxhash.xxh3_64_digest(msgspec.msgpack.encode((views, self.newest, self.started)))

    def applied(self, stamp: Stamp) -> Standing | None:
        return next((s for s in self.standings.values() if s.applied == stamp), None)

    def seats(self, member: str) -> bool:
        return any(member in members for members in self.seating.values())

    def late(self) -> list[str]:
        """Those who have yet to post what this rank expects, or to apply a step that another has applied."""
        return [
            member
            for member, s in self.staying.items()
            if (s.round, s.meeting) != (self.round, self.meeting) or (s.pending and self.applied(s.pending))
        ]

    def finished(self) -> bool:
        """Whether all who were training are leaving of their own accord."""
        training = self._roster.settling or any(s.applied or s.ready for s in self.staying.values())
        return not training and any(s.applied for s in self.standings.values())

    def obstacle(self) -> str | None:
        """Why no epoch can begin, though nobody is late."""
        if self._roster.settling or any(m not in self.staying for ms in self.seating.values() for m in ms):
            return "the members are still changing"
        absent = [replica for replica in range(len(self._degrees)) if replica not in self.seating]
        if absent and not self.started:
            return f"not all ranks of the replicas {absent} have joined"
        return None if self.seating else "no replica has min_degree ranks"

    def holders(self) -> dict[Seat, list[MemberRecord]]:
        found: dict[Seat, list[MemberRecord]] = {}
        for member, standing in sorted(self.standings.items()):
            for degree, rank in standing.held if self.newest and standing.applied == self.newest else ():
                seat = Seat(max(self._degrees), degree, rank)
                found.setdefault(seat, []).append(self._roster.members[member])
        return found

    def epoch(self, start: int) -> Epoch:
        stamp, holders = self.newest or Stamp(self.round, start), self.holders()
        if not self.started:
            first, full = [self._roster.members[member] for member in self.seating[0]], max(self._degrees)
            holders = {Seat(full, len(first), rank): [member] for rank, member in enumerate(first)}
        loss = loss_of(standing) if (standing := self.applied(stamp)) else 0.0
        return Epoch(
            self.round, self.meeting, self._view_id, self.seating, stamp, not self.started, holders, loss
        )


def unheld(cuts: Mapping[str, FusedSplit | None], seats: Iterable[Seat]) -> str | None:
    """Something that none of these seats holds, in words."""
    if not (seats := list(seats)):
        return "any of the training state"
    for cut, name in {cut: name for name, cut in reversed(list(cuts.items()))}.items():
        if cut:
            held = merged(part for seat in seats for part in cut.held(seat))
            edges = [0, *(edge for part in held for edge in (part.start, part.stop)), cut.size]
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                if start < stop:
                    return f"{start}:{stop} along dimension {cut.dim} of {name!r}"
    return None


def ended(roster: Roster, epoch: Epoch) -> str | None:
    """Why an epoch cannot go on."""
    for member_id in epoch.members:
        member = roster.members.get(member_id)
        if member is None and not roster.awaited(member_id):
            return roster.fate(member_id)
        if member and member.leaving:
            return f"{member.label} is leaving"
        if member and member.standing and member.standing.round > epoch.round:
            return f"{member.label} has stopped to regroup"
    return None
