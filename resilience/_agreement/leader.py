"""A group's decisions, made on its first rank: which version to stage, and when to offer it."""

import math
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from .._membership import Progress, Setback, Stamp, View
from .availability import Catalog
from .messages import Ask, Failure, Fault, Order, Outcome, Phase, Status, Stay, history
from .retries import Retries

_NEXT_RUN_WAIT = 0.25  # a new run's first version may have been published and not yet announced
_FINISHED = Failure(Fault.FINISHED, "the run has finished")
_LOST = Failure(
    Fault.OTHER, "the weights were discarded, the run has finished, and nobody holds its last version"
)


class Leader:
    """Turns a group's statuses into its order, for one view. Call `decide` after every change, and at `wake`."""

    def __init__(self, view: View, lease: float) -> None:
        self.order = Order()
        self.progress = Progress(view.id)
        self.wake = math.inf
        self._ranks = view.members
        self._retries = Retries(lease)
        self._current: Stamp | None = None  # what every rank has applied
        self._staged: Stamp | None = None
        self._history = ""  # of a rank that has taken this view's last offer
        self._declined: Stamp | None = None  # polling does not bring this one up again
        self._told_finished: Stamp | None = None
        self._excused: Stamp | None = None  # its misfit is not reported, since the next version may mend it
        self._strict = True
        self._asked_at = math.inf
        # The arguments of the present call of `decide`.
        self._now, self._paused = 0.0, False
        self._statuses: list[Status] = []

    @property
    def between_offers(self) -> bool:
        """Whether the view can change without some ranks taking an offer that others never see."""
        return self.order.phase < Phase.FENCE

    def decide(self, now: float, statuses: Mapping[str, Status], catalog: Catalog, *, paused: bool) -> Order:
        """With `paused`, no new offer is made."""
        self.wake, self._now, self._paused = math.inf, now, paused
        if absent := [rank for rank, member in enumerate(self._ranks) if member not in statuses]:
            self._set(waiting=f"{_ranks(absent)} of the group has not reported")
            return self.order
        self._statuses = [statuses[member] for member in self._ranks]
        self._asked_at = min(self._asked_at, now) if any(s.ask for s in self._statuses) else math.inf
        if not self.order.round:
            for status in self._statuses:
                self._set(trouble=self.order.trouble or status.trouble)
                for past, stay in status.stays.items():
                    self._grant(past, stay)
        before = None
        while before != (self.order.round, self.order.phase):
            before = (self.order.round, self.order.phase)
            if paused and self.order.phase in (Phase.IDLE, Phase.READY):
                break
            _STEPS[self.order.phase](self, catalog)
        if self.order.phase is not Phase.OFFER:
            self._set(discarded=tuple(member for member in self._ranks if statuses[member].discarded))
        if _closing(catalog) or self._reshaping:  # only those who are leaving need to know
            self.progress = replace(self.progress, staged=self._staged)
        return self.order

    # One step for each phase

    def _idle(self, catalog: Catalog) -> None:
        self.progress = replace(self.progress, holdings=tuple(s.holding for s in self._statuses if s.holding))
        target = self._target(catalog)
        if target is None or self._retries.failing(target):
            self._stay(catalog, self._current)
            target = self._target(catalog)
        if target and self._due(target, catalog):
            self._begin(Phase.FETCH, target, holdings=catalog.versions[target], strict=self._strict)
        elif target is None and self._finished(catalog):
            self._told_finished = self._current
            self._begin(Phase.FENCE, self._current, failure=_LOST if self._discarded else _FINISHED)
        elif target is None:
            self._set(waiting=self._why_none(catalog))

    def _fetch(self, catalog: Catalog) -> None:
        stamp = self.order.stamp
        if stamp is None or not self._lacks(stamp) or _superseded(stamp, catalog):
            return self._rest()
        ended = [(rank, s.failure) for rank, s in enumerate(self._statuses) if s.fetched == self.order.round]
        failures = [(failure.fault, rank, failure.reason, failure.kind) for rank, failure in ended if failure]
        if not failures and len(ended) < len(self._ranks):
            return self._set(waiting=f"version {stamp.version} is still being fetched")
        if failures:
            fault, rank, reason, kind = max(failures)
            reason = f"rank {rank}: {reason}" if len(self._ranks) > 1 else reason
            if fault is Fault.LAYOUT and self._excused in (None, stamp) and _followed(stamp, catalog):
                fault, self._excused = Fault.STALE, stamp
            if fault.retried:
                self._strict = False
                if self._retries.failed(self._now, stamp, fault, self.order.holdings, catalog):
                    self._set_back(Setback(stamp, reason, rank, kind))
                return self._rest(waiting=f"version {stamp.version} could not be fetched: {reason}")
            self._set_back(Setback(stamp, reason, rank, kind))
            self._excused = None
            self._set(failure=Failure(fault, reason, kind))
        else:
            self._retries.succeeded(stamp)
            self._staged, self._excused = stamp, None
            if (setback := self.progress.setback) and not (setback.kind == "apply" and self.order.trouble):
                self.progress = replace(self.progress, setback=None)  # a failed apply stays on record
        # Offered even if a newer version has come meanwhile, or a fast trainer would starve the group.
        wanted = self._wanted(stamp, catalog) and not self._paused
        return self._set(phase=Phase.FENCE if wanted else Phase.READY, holdings=())

    def _ready(self, catalog: Catalog) -> None:
        stamp, target = self.order.stamp, self._target(catalog)
        outdated = stamp and target and target > stamp and self._due(target, catalog)
        if stamp is None or outdated or not self._lacks(stamp) or _superseded(stamp, catalog):
            self._rest()
        elif self._wanted(stamp, catalog):
            self._set(phase=Phase.FENCE)
        else:
            self._set(waiting=f"version {stamp.version} is staged, and is below min_version")

    def _fence(self, catalog: Catalog) -> None:
        if self.order.stamp and not self.order.failure and _superseded(self.order.stamp, catalog):
            return self._rest()
        if any(s.fenced != self.order.round for s in self._statuses):
            return None
        at: dict[str, int] = {}
        for past, polls in (s.polls for s in self._statuses):
            at[past] = max(at.get(past, 0), polls + 1)
        if len(at) > 1:
            at.pop("", None)  # newcomers have nothing to decode yet, and each began to poll at its own time
        self._history, self._strict = history(self.progress.view, self.order.round), True
        trouble = self.order.trouble if self.order.failure else None  # each rank keeps it until it applies
        return self._set(phase=Phase.OFFER, at=at, waiting="", trouble=trouble, discarded=())

    def _offer(self, catalog: Catalog) -> None:
        stamp = self.order.stamp
        outcomes = {rank: s for rank, s in enumerate(self._statuses) if s.settled == self.order.round}
        kinds = {s.outcome for s in outcomes.values()}
        if stamp and (Outcome.FAILED in kinds or len(kinds) > 1):
            failed = next((rank for rank, s in outcomes.items() if s.complaint), None)
            reason = f"version {stamp.version}: " + (
                "only some ranks applied it"
                if failed is None
                else f"rank {failed} failed to apply it: {outcomes[failed].complaint}"
            )
            self._set(trouble=reason)
            self._set_back(Setback(stamp, reason, failed, "apply"))
        if late := [rank for rank in range(len(self._ranks)) if rank not in outcomes]:
            if any(ask.history == self._history for ask in self._asks):
                self._set(waiting=f"{_ranks(late)} of the group has not applied or discarded the last offer")
                if stamp and kinds == {Outcome.APPLIED} and max(catalog.versions, default=stamp) <= stamp:
                    self._stay(catalog, stamp)
            return
        if kinds == {Outcome.APPLIED}:
            self._current = stamp
            self.progress = replace(self.progress, applied=stamp)
        elif kinds == {Outcome.DISCARDED}:
            self._declined = stamp
        elif stamp:
            self._current = self._declined = None
            if self._polled:  # an apply that always fails must not keep the group busy
                self._retries.postpone(self._now, stamp)
        self._set(stays={past: stay for past, stay in self.order.stays.items() if past == self._history})
        self._rest()

    # What the callers want

    @property
    def _asks(self) -> list[Ask]:
        """Those that have no answer yet."""
        return [s.ask for s in self._statuses if s.ask and not s.ask.answered_by(self.order.stays)]

    @property
    def _polled(self) -> bool:
        return any(s.polling for s in self._statuses)

    @property
    def _reshaping(self) -> bool:
        """A group that has served fills its new layout unasked, while the holders are still there."""
        return not self._history and any(s.experienced for s in self._statuses)

    @property
    def _discarded(self) -> bool:
        return any(s.discarded for s in self._statuses)

    def _lacks(self, stamp: Stamp) -> bool:
        return self._current is None or stamp > self._current or (stamp == self._current and self._discarded)

    def _wanted(self, stamp: Stamp, catalog: Catalog) -> bool:
        last = catalog.head is not None and catalog.head.finished
        return self._polled or any(self.order.failure or last or ask.suits(stamp) for ask in self._asks)

    def _target(self, catalog: Catalog) -> Stamp | None:
        """The version to stage next, if any is wanted."""
        asks, eager = self._asks, self._polled or _closing(catalog) or self._reshaping
        options = [
            stamp
            for stamp in catalog.versions
            if self._lacks(stamp)
            and (
                any(ask.suits(stamp) for ask in asks)
                or (eager and (self._declined is None or stamp > self._declined))
            )
        ]
        for stamp in options:  # one that keeps failing gives way to an older one until its next try
            if not self._retries.failing(stamp) or self._due(stamp, catalog):
                return stamp
        return options[0] if options else None

    def _due(self, stamp: Stamp, catalog: Catalog) -> bool:
        return self._reached(self._retries.due(stamp, catalog))

    def _reached(self, time: float) -> bool:
        if time > self._now:
            self.wake = min(self.wake, time)
        return time <= self._now

    def _stay(self, catalog: Catalog, present: Stamp | None) -> None:
        """Answer the asks that the present version satisfies. The same answer goes to the same ask of each rank."""
        if present is None or self._discarded or _superseded(present, catalog):
            return
        for ask in self._asks:
            content = (ask.history, ask.content) == (self._history, present)
            if content and (not catalog.next_run or self._reached(self._asked_at + _NEXT_RUN_WAIT)):
                self._grant(ask.history, Stay(ask.index, present))

    def _grant(self, past: str, stay: Stay) -> None:
        if past not in self.order.stays or self.order.stays[past].index < stay.index:
            self._set(stays=self.order.stays | {past: stay})

    def _finished(self, catalog: Catalog) -> bool:
        head = catalog.head
        if not (head and head.finished) or catalog.next_run:
            return False
        if head.stamp != self._current:
            return any(not ask.suits(head.stamp) for ask in self._asks)
        unmet = any(ask.content is None or self._discarded for ask in self._asks)
        return unmet or (self._polled and self._told_finished != self._current)

    def _why_none(self, catalog: Catalog) -> str:
        if not self._asks:
            return self.order.waiting  # nobody would read it, so it is not worth a message
        if catalog.head is None:
            return "no version is complete yet: every trainer rank must publish it"
        newest = catalog.head.stamp
        if newest in catalog.versions or not self._lacks(newest):
            return f"the newest complete version is {newest.version}"
        return f"no live member holds version {newest.version}"

    def _begin(self, phase: Phase, stamp: Stamp | None, **fields: object) -> None:
        self._set(round=self.order.round + 1, phase=phase, stamp=stamp, waiting="", **fields)

    def _rest(self, waiting: str = "") -> None:
        self._set(phase=Phase.IDLE, stamp=None, holdings=(), failure=None, at={}, waiting=waiting)

    def _set_back(self, setback: Setback) -> None:
        self.progress = replace(self.progress, setback=setback)

    def _set(self, **fields: object) -> None:
        self.order = replace(self.order, **fields)


_STEPS: dict[Phase, Callable[[Leader, Catalog], None]] = {
    Phase.IDLE: Leader._idle,
    Phase.FETCH: Leader._fetch,
    Phase.READY: Leader._ready,
    Phase.FENCE: Leader._fence,
    Phase.OFFER: Leader._offer,
}


def _closing(catalog: Catalog) -> bool:
    return catalog.head is not None and catalog.head.closing


def _followed(stamp: Stamp, catalog: Catalog) -> bool:
    return catalog.head is not None and (catalog.head.comparing or catalog.head.stamp > stamp)


def _superseded(stamp: Stamp, catalog: Catalog) -> bool:
    return catalog.head is not None and catalog.head.stamp.run > stamp.run


def _ranks(ranks: list[int]) -> str:
    return f"rank {', '.join(map(str, ranks[:8]))}"
