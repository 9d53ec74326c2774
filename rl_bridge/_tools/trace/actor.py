"""One member of a job, as its own dump and those of the others tell of it."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field

from resilience._membership import Cause, MemberDump, MemberEvent, MemberRecord, Reason, Stamp, is_group
from transport._link import LEASE
from transport._runtime.recorder import CANCELLED, DONE, TIMEOUT

CALLS = ("publish", "wait", "wait_for", "linger", "ask", "apply", "discard")  # what the user's code does
_LATE = 1.0  # seconds by which a dump may be overdue on a busy host
PRESENT = Reason(None, "")
_LOSSES: dict[str | None, str] = {
    Cause.DIED: "died",
    Cause.SILENT: "frozen",
    Cause.NO_ANSWER: "frozen",
    Cause.DUPLICATE: "duplicate",
    Cause.STUCK: "stuck",
    Cause.SLOW: "slow",
    Cause.CUT_OFF: "cut off",
    Cause.EXCLUDED: "symptom",
    Cause.OVERDUE: "symptom",
    Cause.OTHERS_ERROR: "symptom",
}
_STOPS = {"RunFinished", "KeyboardInterrupt", "GeneratorExit", "CancelledError", "Cancelled"}
# Another's fault, as seen from here.
_SYMPTOMS = {"TimeoutError", "PeerLost", "Dropped", "GroupChanged", "CollectiveError", "ShardLost"}


def ending(event: MemberEvent) -> float:
    return math.inf if event.end is None else event.end


def stamp_of(event: MemberEvent) -> Stamp:
    return Stamp(event.run or 0, event.version or 0)


@dataclass(eq=False)
class Actor:
    """A member, whether or not it has left a dump."""

    id: str
    team: str
    rank: int | None
    world_size: int
    joined: float
    dump: MemberDump | None = None
    gone: float = math.inf
    why: Reason = PRESENT
    reached: list[tuple[float, Stamp]] = field(default_factory=list)
    """When it was known to have published or applied each version."""

    @property
    def label(self) -> str:
        if not self.id and self.rank is None:  # the evidence does not say which
            return f"a rank of group {self.team!r}" if self.generates else "a trainer rank"
        return MemberRecord(self.id, self.team, self.rank, self.world_size).label

    @property
    def generates(self) -> bool:
        return is_group(self.team)

    @property
    def duplicate(self) -> bool:
        """It never had the rank that it claimed, so it says nothing about the one that has."""
        close = self.last("close")
        return (close.cause if close else self.cause) == Cause.DUPLICATE

    @property
    def cause(self) -> str | None:
        return self.why.cause

    @property
    def loss(self) -> str | None:
        """How it was lost. None for a member that is still there, or has left in good order."""
        if self.cause in _LOSSES:
            return _LOSSES[self.cause]
        if (error := self.why.left_on) is None or error in _STOPS:
            return None
        return "symptom" if error in _SYMPTOMS else "error"

    @property
    def struck(self) -> float:
        """When its fault began. Silence is noticed a lease later."""
        if self.loss != "frozen":
            return self.gone
        thawed = self.last_sign > self.gone
        return max(self.gone - self.lease, self.joined if thawed else self.last_sign)

    @property
    def level(self) -> Stamp | None:
        return max((stamp for _, stamp in self.reached), default=None)

    @property
    def last_sign(self) -> float:
        return self.dump.header.now if self.dump else self.joined

    @property
    def lease(self) -> float:
        return self.dump.header.owner.lease if self.dump else LEASE

    @functools.cached_property
    def last_work(self) -> float:
        """When it began the last publish or apply that succeeded."""
        return max((e.start for e in self.events("publish", "apply") if e.state == DONE), default=-math.inf)

    @functools.cached_property
    def _by_kind(self) -> dict[str, list[MemberEvent]]:
        found = defaultdict(list)
        for event in self.dump.events if self.dump else ():
            found[event.kind].append(event)
        return found

    def events(self, *kinds: str, until: float = math.inf) -> list[MemberEvent]:
        """In the order of their ends, with the open ones last."""
        found = [e for kind in kinds for e in self._by_kind.get(kind, ()) if e.start <= until]
        return sorted(found, key=lambda event: (ending(event), event.seq))

    def last(self, *kinds: str, until: float = math.inf) -> MemberEvent | None:
        return next(reversed(self.events(*kinds, until=until)), None)

    def waits(self, until: float) -> MemberEvent | None:
        """The call that it was in at that time, or that had last failed to return what it wanted."""
        last = self.last(*CALLS, until=until)
        return last if last and (ending(last) > until or last.state in (TIMEOUT, CANCELLED)) else None

    def speaks_for(self, time: float) -> bool:
        """Whether what its dump lacks had not happened by then."""
        if self.dump is None or not self.dump.whole:
            return False
        header = self.dump.header
        return header.closed or time <= header.now + header.interval + _LATE

    def stopped_by(self, time: float) -> bool:
        """Whether its dump is whole, but ends before then."""
        return bool(self.dump and self.dump.whole) and not self.speaks_for(time)

    def shares_process(self, other: "Actor") -> bool:
        a, b = self.dump, other.dump
        return bool(a and b and (a.header.host, a.header.pid) == (b.header.host, b.header.pid))


@dataclass(frozen=True)
class Finding:
    """Something that went wrong. Whether it is a first cause is decided later, among all of them."""

    actor: Actor
    time: float
    reason: str
    kind: str = "stall"
    weak: bool = False  # it counts only if nothing else explains the trouble
