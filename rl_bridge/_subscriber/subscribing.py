"""A generator rank on the I/O thread: it carries out what the group agrees on."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable

import anyio

from resilience import Dropped, GroupChanged
from resilience._agreement import (
    Failure,
    Fault,
    Offer,
    Order,
    Outcome,
    Rank,
    Status,
    catalog,
    handed_over,
    must_hand_over,
)
from resilience._layout import ShardLayout
from resilience._membership import MemberRecord, Stamp, Team, View, transactions
from resilience._membership.store import Txn
from resilience._transfer import CHANGED, Fetched, Fetcher, FetchRequest, Lendable, Read, Target
from transport import PeerLost

from .._member import Held, Joining, PeerStatistics, Readable, Role, Statistics, lag
from .applying import Applying
from .elastic_weights import ElasticWeights, WeightOptions
from .readable import Keeper, readable
from .rounds import Round, Rounds
from .state import ApplyEvent, ApplyState
from .unsettled import Unsettled

log = logging.getLogger("rl_bridge")


class Subscribing(Role):
    """A generator rank's side on the I/O thread: its place in the group, its rounds and its weights."""

    def __init__(self, joining: Joining, me: MemberRecord, options: WeightOptions) -> None:
        super().__init__(joining, me)
        membership, serve = self.membership, options.serve
        self.keeper: Keeper | None = None
        self.fetcher = Fetcher(membership, self.settings, serve=serve)
        self.applying = Applying(lends=serve or me.min_world_size is not None, may_unmap=not serve)
        self._weights = ElasticWeights(membership, options)
        self.rounds = Rounds(membership, self.fetcher, self._weights, self.applying, self._fetched)
        self._rank = Rank(membership.me)
        self._follower = self._rank.follower
        self._team = Team(membership, Status, Order, self.react)
        self._view: View | None = None
        self._offer: Offer | None = None  # the last one that the caller got
        self._concluded: Offer | None = None  # the last one that it applied, or failed to
        self.unsettled = Unsettled(patience=2 * self.settings.lease)
        membership.duty, membership.on_return = self._announce, self._returned
        membership.may_grow = lambda: self._rank.may_grow

    # Decisions

    def step(self) -> float:
        membership, team, follower = self.membership, self._team, self._follower
        view = None if self._stopped or membership.me.leaving else self._standing_view()
        if view != self._view:
            self._enter(view)
        while team.view:
            team.report(follower.status)
            self._note_applied()
            order = self._rank.lead(
                time.monotonic(), membership.roster, team.statuses, writing_view=membership.writing_view
            )
            if order:
                team.announce(order)
            if team.order is None or team.order is follower.order:
                break
            follower.hear(team.order)
        self.rounds.steer(follower.view, follower.order)
        if follower.order.trouble:
            self._distrust(follower.order.trouble)
        return self._rank.wake

    def _standing_view(self) -> View | None:
        """To leave a view that the store has only lost would undo rounds that the other ranks still count on."""
        membership, held = self.membership, self._view
        if (
            held
            and not membership.error
            and transactions.has_lost(membership.roster, membership.me.team, held)
        ):
            return held
        return membership.view

    def _returned(self) -> None:
        if (me := self.membership.me).world_size > 1:
            self.trouble = f"{me.label} was silent for its whole lease, and its group has changed since"

    def _note_applied(self) -> None:
        order = self._team.order
        if order and order.stamp:
            for member, status in self._team.statuses.items():
                if status.settled == order.round and status.outcome is Outcome.APPLIED:
                    self._team.note_progress(member, order.stamp.run, order.stamp.version)

    def _enter(self, view: View | None) -> None:
        before, self._view = self._view, view
        if before and view and not set(before.members) <= set(view.members):
            self.trouble = view.reason
        if view:
            log.info("group %r, epoch %d: %s", self.membership.me.team, view.epoch, view.reason)
        active = view if view and view.active else None
        self._team.enter(active)
        self._rank.enter(active)
        self._weights.enter(view, self.applying.target)

    def _distrust(self, reason: str) -> None:
        if self.trouble != reason:
            self.trouble = reason
            log.warning("group %r is unusable until its next sync: %s", self.membership.me.team, reason)

    def _announce(self) -> Txn | None:
        view, progress = self._rank.view, self._rank.progress
        if view and progress:
            return transactions.announce(self.membership.roster, self._rank.me.team, view, progress)
        return None

    def _fetched(self, round: int, failure: Failure | None) -> None:
        self._follower.fetched(round, failure)
        self.react()

    # The caller's calls

    async def ask(self, min_version: int | None) -> Offer:
        follower = self._follower
        if follower.status.ask:
            raise RuntimeError("another fetch or sync is waiting on this subscriber; call them one at a time")
        if self._offer:
            self.abandoned()
            self.discard(self._offer)  # its staging is needed for the next one
        follower.ask(min_version)
        try:
            self.react()
            while True:
                await self.membership.confirm()
                if offer := follower.answer():
                    if not (self._superseded(offer) and self.may_skip(offer)):
                        return self._hand_out(offer)
                    self.discard(offer)
                    follower.ask(min_version)
                    self.react()
                await self.changed.wait()
        finally:
            follower.stop_asking()
            self.react()

    async def poll(self) -> Offer | None:
        await self.membership.confirm()
        if self._follower.has(self.applying.stamp) and await self.applying.look_discarded():
            log.warning("the weights have been overwritten outside on_apply, so they are fetched again")
            self.applying.note(ApplyEvent.INVALIDATE)
            self.invalidated()
        while self._follower.held_up:
            if self._team.cut_off:
                raise PeerLost(f"this rank is cut off from its group: {self._team.cut_off}")
            await self.changed.wait()
            self.membership.check()
        first = not self._follower.status.polling
        offer = self._follower.poll()
        if first:
            self.react()
        return offer and self._hand_out(offer)

    def abandoned(self) -> Offer | None:
        """The open offer, if the caller has let go of its `Staged`."""
        offer = self._offer
        if offer and offer.stamp and self._undecided(offer) and self.unsettled.lost(offer.stamp.version):
            return offer
        return None

    def invalidated(self) -> None:
        """Tell the group, which then fetches its version again."""
        if self.applying.stamp is None:
            self._follower.discarded(True)
            self.react()

    @property
    def usable(self) -> bool:
        others_discarded = set(self._follower.order.discarded) - {self._rank.me.id}
        dropped = isinstance(self.membership.error, Dropped)
        return self.applying.stamp is not None and not (self.trouble or others_discarded or dropped)

    def take_back(self, offer: Offer | None) -> None:
        """The caller was cancelled before it could use this, so its next call gets it."""
        if offer is None or not offer.round or self._follower.open(offer):
            self._follower.take_back()
            self._offer = None

    def may_skip(self, offer: Offer) -> bool:
        """Whether a `sync` whose offer was void may go on to the next one without falling out of step."""
        return offer.view != self._follower.view or not self._view or len(self._view.members) == 1

    def why_waiting(self) -> str:
        membership, team = self.membership, self._rank.me.team
        view = membership.roster.views.get(team)
        if self._rank.view:
            why = (
                self._team.cut_off or self._follower.order.waiting or "the group has not agreed on a version"
            )
        elif view and not view.active:
            why = f"group {team!r} is set aside until it has its ranks again: {view.reason}"
        elif view:
            why = f"this is a spare, and group {team!r} has no vacancy"
        else:
            joined = {member.rank for member in membership.roster.teams.get(team, {}).values()}
            why = f"group {team!r} still lacks rank {[r for r in range(membership.me.world_size) if r not in joined]}"
        return why if membership.store else f"{why}; {membership.outage}"

    def _hand_out(self, offer: Offer) -> Offer:
        if offer.failure:
            self.discard(offer)
            raise self.rounds.error((offer.view, offer.round), offer.failure)
        self._offer = offer
        return offer

    def _superseded(self, offer: Offer) -> bool:
        head = self.membership.roster.head
        return bool(
            offer.round and not offer.failure and offer.stamp and head and head.stamp.run > offer.stamp.run
        )

    def _undecided(self, offer: Offer) -> bool:
        """Whether it is open, and its apply has not begun."""
        return self._follower.open(offer) and not (self.applying.copying or self.applying.written is offer)

    def discard(self, offer: Offer) -> None:
        if self._undecided(offer):
            self._follower.settle(offer, Outcome.DISCARDED)
            self.react()

    async def write(self, offer: Offer, round: Round | None, prepare: Callable[[], None]) -> Target:
        """Copy the staged version into the weights. Once it has begun, a cancellation waits for it."""
        await self.membership.confirm()
        if not offer.round:
            return await self._refill(offer, prepare)
        if offer.view != self._follower.view:
            raise GroupChanged(
                f"the group has changed since this was staged ({self.trouble or 'it grew'}); fetch again"
            )
        if not (self._undecided(offer) and round and (request := round.request)):
            raise RuntimeError(
                "this staged version was applied or discarded already, or a later fetch replaced it"
            )
        if self._superseded(offer):
            self.discard(offer)
            raise GroupChanged(
                "the trainer has restarted since this was staged, so its run is over; fetch again"
            )
        try:
            round.live = await self.applying.write(offer, self.fetcher, request, round.fetched, prepare)
            self._follower.writing()
            self.trouble = self.trouble if offer.view != self._follower.view else None
        except Exception as error:
            self.conclude(offer, error)
            raise
        finally:
            self.changed.notify()
        return request.target

    async def _refill(self, offer: Offer, prepare: Callable[[], None]) -> Target:
        """The group stays on its version, and this rank's weights have lost it.

        Other ranks may have returned from this call already, so a round would put the group out of step.
        """
        target, stamp, me = self.applying.target, offer.stamp, self._rank.me.id
        if not (target and stamp and self._follower.has(stamp)):
            raise RuntimeError(f"the weights no longer hold version {stamp and stamp.version}; fetch again")
        log.warning("the weights no longer hold version %d, so it is fetched again", stamp.version)
        self.applying.note(ApplyEvent.INVALIDATE)
        self._follower.discarded(False)
        self.react()
        holdings = [h for h in catalog(self.membership.roster, ()).versions.get(stamp, ()) if h.member != me]
        request = FetchRequest(target, self._weights.place(target), holdings, strict=False, own=None)
        fetcher = Fetcher(self.membership, self.settings, serve=False)  # the other may hold the next version
        fetcher.received = self.fetcher.received
        try:
            await self.applying.write(offer, fetcher, request, Fetched(reserved=True), prepare)
        except PeerLost as error:
            raise GroupChanged(f"this rank's weights were discarded, and {error}; fetch again") from None
        finally:
            self.invalidated()
            with anyio.CancelScope(shield=True):
                await fetcher.aclose()
            self.changed.notify()
        return target

    def conclude(self, offer: Offer, error: BaseException | None) -> None:
        """Tell the group how an apply has ended, its hook included."""
        applying, follower = self.applying, self._follower
        if applying.written is offer and applying.state is ApplyState.WRITTEN:
            applying.note(ApplyEvent.FAIL if error else ApplyEvent.CONFIRM)
        if follower.open(offer):
            self._concluded = offer
        if error is None:
            follower.settle(offer, Outcome.APPLIED, holding=applying.holding(self._rank.me.id))
        elif follower.open(offer):
            if applying.stamp in (None, offer.stamp):
                applying.note(ApplyEvent.INVALIDATE)
                follower.writing()
            follower.settle(offer, Outcome.FAILED, repr(error)[:2000])
            self.trouble = f"applying has failed: {error!r}"
        if error is None or not offer.round:
            self.invalidated()
        self.react()

    # Serving, and leaving

    def layout(self, digest: bytes) -> ShardLayout | None:
        target, manifest = self.applying.target, self.applying.manifest
        layouts = (target and target.layout, manifest)
        return next((layout for layout in layouts if layout and layout.digest == digest), None)

    def find(self, read: Read) -> Lendable | Failure:
        if read.intake is not None:
            intake = self.fetcher.intakes.get(read.intake)
            return intake if intake and intake.stamp == read.stamp else Failure(Fault.GONE, "it has moved on")
        live = self.applying.holder_of(read.stamp)
        return live if live and live.layout.digest == read.digest and live.readable() else CHANGED

    def readable(self) -> dict[Held, Readable]:
        return readable(self.applying, self.membership, self._weights.options.rename, self.keeper)

    def statistics(self) -> Statistics:
        common, fetcher, stamp = super().statistics(), self.fetcher, self.applying.stamp
        sources = list(fetcher.sources.open.values())
        peers = [PeerStatistics(s.link.control.peer, s.link.name, False, s.rate) for s in sources]
        return dataclasses.replace(
            common,
            version=stamp.version if stamp else None,
            lags={self.membership.me.team: lag(self.membership.roster.head, stamp)},
            bytes_fetched=fetcher.received.nbytes,
            plans_made=fetcher.plans_made,
            peers=(*common.peers, *peers),
        )

    async def deliver(self) -> None:
        membership, view = self.membership, self._rank.view
        with anyio.move_on_after(membership.lease):  # the trainer should hear what was applied
            await self.changed.until(
                lambda: self._rank.view is not view or self._reported() or not membership.store
            )
        holding = self._follower.status.holding
        if membership.store and must_hand_over(membership.roster, membership.me, self._rank.view, holding):
            with contextlib.suppress(Dropped):
                await membership.update(leaving=True, handover=holding)
            await self.changed.until(
                lambda: (
                    membership.error or not membership.store or handed_over(membership.roster, membership.me)
                )
            )

    def _reported(self) -> bool:
        offer, progress = self._concluded, self.membership.roster.progress.get(self._rank.me.team)
        if offer is None or offer.stamp is None or offer.view != self._follower.view:
            return True
        known = [progress.applied, progress.setback and progress.setback.stamp] if progress else []
        return any(isinstance(stamp, Stamp) and stamp >= offer.stamp for stamp in known)

    async def stop(self) -> None:
        await self.rounds.stop()
        await self._team.tasks.stop()
        await self.fetcher.aclose()
        # This object is full of cycles, so what it kept would stay until the next full collection.
        self.applying.close()
        self._weights.close()
