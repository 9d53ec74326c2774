"""One rank's side of the agreement."""

from dataclasses import dataclass

from msgspec.structs import replace

from .._membership import Holding, Stamp
from .messages import Ask, Failure, Order, Outcome, Phase, Status, Stay, history


@dataclass(frozen=True)
class Offer:
    """An answer for the caller: a version to apply, an error, or with neither a round, the present version."""

    view: str
    round: int
    stamp: Stamp | None
    failure: Failure | None = None


@dataclass(frozen=True)
class _Calls:
    """The caller's calls since the last offer that it took, in whichever view that was."""

    history: str = ""
    polls: int = 0
    stays: int = 0
    stayed_on: Stamp | None = None


class Follower:
    """One generator rank's side of its group's agreement: what it reports, and what its caller is offered."""

    def __init__(self) -> None:
        self.view = ""
        self.order = Order()
        self.status = Status()
        self._present: Stamp | None = None  # what it has applied, unless the group has lost a rank since
        self._calls = self._before = _Calls()

    def enter(self, view: str, *, grown: bool = False) -> None:
        """A group that has only `grown` decodes on in its old layout, and in lockstep, until the next offer."""
        old, calls = self.status, self._calls
        trouble = (self.order.trouble if self.order.round else old.trouble) if grown else None
        self.view, self.order = view, Order()
        stays = {calls.history: Stay(calls.stays, calls.stayed_on)} if grown and calls.stayed_on else {}
        self.status = Status(
            old.ask, old.polling, old.holding, old.discarded, old.experienced, stays, trouble
        )
        self._has(self._present if grown else None)

    def hear(self, order: Order) -> None:
        self.order = order
        if order.phase is Phase.FENCE:
            self._set(fenced=order.round, polls=(self._calls.history, self._calls.polls))

    @property
    def held_up(self) -> bool:
        """Whether `poll` must wait: the leader is choosing which call gets the offer."""
        return self.order.phase is Phase.FENCE

    def fetched(self, round: int, failure: Failure | None) -> None:
        self._set(fetched=round, failure=failure)

    def ask(self, min_version: int | None) -> None:
        present, calls = self._present, self._calls
        enough = present is not None and min_version is not None and present.version >= min_version
        self._set(ask=Ask(min_version, calls.history, calls.stays + 1, present if enough else None))

    def stop_asking(self) -> None:
        self._set(ask=None)

    def answer(self) -> Offer | None:
        """What the waiting `fetch` or `sync` returns, if it is decided."""
        ask = self.status.ask
        if ask is None or not (ask.answered_by(self.order.stays) or self._on_offer):
            return None
        self._before = calls = self._calls
        self.stop_asking()
        if not ask.answered_by(self.order.stays):
            return self._take()
        self._calls = _Calls(calls.history, calls.polls, calls.stays + 1, ask.content)
        return Offer(self.view, 0, ask.content)

    def poll(self) -> Offer | None:
        if not self.status.polling:
            self._set(polling=True)
        self._before = calls = self._calls
        if self._on_offer and calls.polls + 1 >= self.order.at.get(calls.history, 0):
            return self._take()
        self._calls = _Calls(calls.history, calls.polls + 1, calls.stays, calls.stayed_on)
        return None

    def take_back(self) -> None:
        """Undo the last `answer` or `poll`, whose result never reached the caller. The view may have changed."""
        self._calls = self._before

    def open(self, offer: Offer) -> bool:
        """Whether the offer is still this rank's to apply."""
        return offer.view == self.view and self._took(offer.round) and offer.round > self.status.settled

    def writing(self) -> None:
        self._set(holding=None)
        self._has(None)

    def has(self, stamp: Stamp | None) -> bool:
        """Whether the group takes this rank to have that version."""
        return stamp is not None and stamp == self._present

    def discarded(self, discarded: bool) -> None:
        """Calls that the group has answered with the present version stay answered, to keep the ranks in step."""
        self._set(holding=None, discarded=discarded)

    def settle(
        self, offer: Offer, outcome: Outcome, complaint: str = "", holding: Holding | None = None
    ) -> None:
        if outcome is Outcome.APPLIED:
            self._set(holding=holding, discarded=False, experienced=True)
        if self.open(offer):
            self._set(settled=offer.round, outcome=outcome, complaint=complaint)
            if outcome is Outcome.APPLIED:
                self._has(offer.stamp)

    @property
    def _on_offer(self) -> bool:
        order = self.order
        return (
            order.phase is Phase.OFFER and order.round > self.status.settled and not self._took(order.round)
        )

    def _took(self, round: int) -> bool:
        return self._calls.history == history(self.view, round)

    def _take(self) -> Offer:
        self._calls = _Calls(history(self.view, self.order.round))
        return Offer(self.view, self.order.round, self.order.stamp, self.order.failure)

    def _has(self, present: Stamp | None) -> None:
        self._present = present
        if ask := self.status.ask:
            self.ask(ask.min_version)

    def _set(self, **fields: object) -> None:
        self.status = replace(self.status, **fields)
