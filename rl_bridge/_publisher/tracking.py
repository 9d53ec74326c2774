"""A publisher's account of the groups: who has applied what, who is late, and who was dropped."""

import math
import time
import weakref
from dataclasses import dataclass, field

from resilience._agreement import Delivery, Groups
from resilience._membership import TRAINER, Cause, Membership, Reason, Stamp, View
from resilience._transfer import Meter
from transport import PeerLost

_NO_TERM = -1
_WATCHED = 32  # of the updates that the caller keeps, so many go on counting late joiners after delivery


@dataclass(eq=False)
class Ticket:
    """One call of `publish`, and what has become of its version."""

    delivery: Delivery
    sent: Meter = field(default_factory=Meter)
    term: int | None = None
    complete: bool = False  # this version or a later one of its term
    checked: bool = False  # the groups that it lost have been looked up in the store

    @property
    def stamp(self) -> Stamp | None:
        return None if self.delivery.run is None else Stamp(self.delivery.run, self.delivery.version)

    def abandon(self) -> None:
        self.term = _NO_TERM


class Tracking:
    """Follows published versions until every group has applied them or is dropped."""

    def __init__(self, membership: Membership, apply_timeout: float | None) -> None:
        self.groups = Groups()
        self.last: Ticket | None = None
        self._membership, self._apply_timeout = membership, apply_timeout
        self._first: int | None = None
        self._tickets: weakref.WeakSet[Ticket] = weakref.WeakSet()
        self._behind: dict[str, tuple[object, float]] = {}  # what a group had done, and since when
        self._expelling: set[str] = set()
        self._seen: object = None

    def begin(self, version: int) -> Ticket:
        self._first = version if self._first is None else min(self._first, version)
        self.last = Ticket(self.groups.begin(version))
        self._tickets.add(self.last)
        return self.last

    def adopt(self, view: View) -> None:
        for ticket in self._tickets:
            if ticket.term is None:
                ticket.delivery.run, ticket.term = view.run, view.term

    def abandon_unformed(self) -> None:
        for ticket in self._tickets:
            if ticket.term is None:
                ticket.abandon()

    def observe(self) -> float:
        """Take note of the roster, and return the time at which a group will be overdue."""
        roster = self._membership.roster
        if self._seen != (seen := (roster.revision, roster.updates)):
            self._seen = seen
            self.groups.observe(roster)
            for ticket in sorted(self._tickets, key=lambda ticket: ticket.delivery.version):
                self._update(ticket)
                if len(self._tickets) > _WATCHED and ticket.complete and ticket.delivery.done(1):
                    self._tickets.remove(ticket)
            lacking = self.lacking(roster.head.stamp, staged_counts=False) if roster.head else {}
            unchanged = {name: was for name, was in self._behind.items() if lacking.get(name) == was[0]}
            self._behind = {name: (done, time.monotonic()) for name, done in lacking.items()} | unchanged
        return self._drop_overdue(self._apply_timeout)

    def lacking(self, stamp: Stamp, *, staged_counts: bool = True) -> dict[str, object]:
        """The live groups that have neither taken this version nor failed to, with their progress so far."""
        lacking: dict[str, object] = {}
        for name, view in self.groups.live.items():
            progress = self._membership.roster.progress.get(name)
            reached: list[Stamp | None] = []
            if progress and progress.view == view.id:
                reached = [progress.applied, progress.setback.stamp if progress.setback else None]
                reached += [progress.staged] if staged_counts else []
            if not any(other and other >= stamp for other in reached):
                lacking[name] = (view.id, *reached)
        return lacking

    async def wait(self, ticket: Ticket, min_groups: int, apply_timeout: float | None) -> None:
        membership = self._membership
        while True:
            self._update(ticket)
            if ticket.delivery.done(min_groups):
                if not ticket.checked and ticket.delivery.awaited - ticket.delivery.delivered:
                    await membership.inquire()  # one may have applied it and gone before the summary came
                    ticket.checked = True
                    continue
                self.groups.reported(ticket.delivery)
                return
            membership.check()
            if ticket.sent.tampered:
                raise RuntimeError(
                    f"the weights were changed before version {ticket.delivery.version} was delivered, and were not "
                    "sent; with snapshot=False, leave them alone until wait() returns"
                )
            if self.hopeless(ticket):
                raise PeerLost(
                    f"version {ticket.delivery.version} can no longer be delivered: {self.why_broken()}"
                )
            self._tickets.add(ticket)
            await membership.changed.wait(self._drop_overdue(apply_timeout) - time.monotonic())

    def why_late(self, ticket: Ticket, min_groups: int, *, comparing: bool) -> str:
        delivery = ticket.delivery
        text = f"version {delivery.version} has reached {len(delivery.delivered)} groups"
        if self._membership.store is None:  # then no group can report, so none is to blame
            return f"{text} that this rank has heard of; {self._membership.outage}"
        if delivery.late:
            text += f"; late: {', '.join(map(repr, sorted(delivery.late)))}"
        else:
            text += f" of min_groups={min_groups}; no other group has applied it"
        if ticket.complete:
            return text
        if comparing:
            return f"{text}; its replicas are still being compared"
        return f"{text}; not every trainer rank has published it"

    def keeping_up(self, max_lag: int | None) -> tuple[list[str], list[str]]:
        """The live groups that are at most `max_lag` behind the last published version, and the others."""
        near, far = list[str](), list[str]()
        for name in sorted(self.groups.live):
            lag = 0
            if self.last and self._first is not None:
                progress = self._membership.roster.progress.get(name)
                applied = progress.applied if progress else None
                has = (
                    applied.version if applied and applied.run == self.last.delivery.run else self._first - 1
                )
                lag = self.last.delivery.version - has
            (near if max_lag is None or lag <= max_lag else far).append(name)
        return near, far

    def hopeless(self, ticket: Ticket) -> bool:
        roster, stamp = self._membership.roster, ticket.stamp
        view = roster.views.get(TRAINER)
        if ticket.term == _NO_TERM:
            return True
        if view is None:
            return False
        if stamp is None:
            return view.active and self._membership.me.id not in view.seats
        if ticket.complete:
            return roster.head is not None and roster.head.stamp.run > stamp.run
        spoiled = view.spoiled and not view.active
        return spoiled or view.run != stamp.run or (view.term != ticket.term and ticket is self.last)

    def why_broken(self) -> str:
        view = self._membership.roster.views.get(TRAINER)
        return (
            f"the trainer has changed ({view.reason if view else 'it is gone'}); publish again on every rank"
        )

    def _update(self, ticket: Ticket) -> None:
        head, stamp = self._membership.roster.head, ticket.stamp
        ticket.complete |= bool(head and stamp and head.stamp.run == stamp.run and head.stamp >= stamp)
        ticket.delivery.observe(self._membership.roster, self.groups)

    def _drop_overdue(self, timeout: float | None) -> float:
        if timeout is None or self._membership.store is None:
            return math.inf
        wake, now = math.inf, time.monotonic()
        for name, (_, since) in self._behind.items():
            if now < since + timeout:
                wake = min(wake, since + timeout)
            elif (view := self.groups.live[name]).id not in self._expelling:
                self._expelling.add(view.id)
                self._membership.tasks.start(self._expel, name, view, self._behind[name], timeout)
        return wake

    async def _expel(self, name: str, view: View, behind: object, timeout: float) -> None:
        if await self._membership.inquire():  # it may be the summary that is late
            self.observe()
            if self._behind.get(name) == behind:
                reason = Reason(Cause.OVERDUE, f"applied nothing within apply_timeout={timeout:g} s")
                await self._membership.expel(view.members, reason)
        self._expelling.remove(view.id)
