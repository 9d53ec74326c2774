"""A trainer rank on the I/O thread: its snapshots, and its part in making a version complete."""

import contextlib
import dataclasses
import logging
import math
import time
from typing import Literal

import anyio
import anyio.lowlevel

from resilience._agreement import Counter, Failure, Fault, Published, Retention, Tally
from resilience._layout import ShardLayout
from resilience._membership import TRAINER, MemberEvent, MemberRecord, Stamp, Team, View, transactions
from resilience._membership.store import Txn
from resilience._transfer import CHANGED, DeltaPolicy, Frozen, Lendable, Live, Read, ShardBuffer
from transport._runtime import Lock, Tasks, fault_point, in_thread, within

from .._member import Held, Joining, Readable, Role, Statistics, lag
from .comparing import Comparer
from .replicas import ReplicatedParts
from .snapshots import Snapshot, Snapshots
from .snapshotter import Draft
from .tracking import Ticket, Tracking
from .transforms import Exchange

log = logging.getLogger("rl_bridge")
_NEWS = 0.25  # seconds in which a leaving rank expects to hear that all have published its last version


class Publishing(Role):
    """A trainer rank's side on the I/O thread: its place in the trainer, its snapshots and their readers."""

    def __init__(
        self,
        joining: Joining,
        me: MemberRecord,
        max_snapshots: int,
        apply_timeout: float | None,
        min_rate: float | None,
        delta: bool | Literal["auto"],
    ) -> None:
        super().__init__(joining, me)
        self.snapshots = Snapshots(max_snapshots)
        self.tracking = Tracking(self.membership, apply_timeout)
        self.serving.min_rate, self.serving.deltas = min_rate, DeltaPolicy(delta)
        self._scans = Tasks()
        self.membership.duty = self._announce
        self._team = Team(self.membership, Published, Tally, self.react)
        self.retention = Retention()
        self._replicas = ReplicatedParts(self.membership, self.snapshots)
        self.exchange = Exchange(self.membership, self.settings, self._last_of)
        self._counter: Counter | None = None  # these two on the first rank only
        self._comparer: Comparer | None = None
        self._misses = 0
        self._published_in: dict[int, View] = {}  # the last version that counted, and its view
        self._unseated_in: int | None = None  # the term, while it has no seat after a stall
        self._closing = self._finished = False
        self._computes = False  # then other ranks may need its posts for its last version
        self._filling: list[int] = []  # the buffer that is being reused, which readers should keep mapped
        self._turn = Lock()

    async def publish(self, draft: Draft, version: int, timeout: float | None, event: MemberEvent) -> Ticket:
        """A timeout discards no snapshot that is full."""
        computation, exchange = draft.computation, self.exchange
        self.settings.device = draft.place.device  # for the links that are opened from now on
        self.serving.deltas.mostly_frozen, self._computes = draft.maker.mostly_frozen, computation is not None
        trades = computation is not None and computation.trades
        waiting = "has no room: other trainer ranks have not published the ones before it"

        async def fill() -> tuple[View | None, Snapshot | None]:
            nonlocal waiting
            if trades:
                await self._formed()
            await turn.enter_async_context(self._turn)
            earlier = await self._admit(version)
            if self._reused(version):  # the run may also have broken during the wait for room
                return None, None
            # The weights belong to the run as it is now, whatever happens during the copy.
            seat, term, reusable = self._view, exchange.board.term, [self._make_room(earlier)]
            snapshot = Snapshot(await in_thread(lambda: draft.maker.take(draft, reusable)), version)
            event.bytes = snapshot.holding.buffer.tensor.nbytes if snapshot.holding.buffer else 0
            if computation:
                waiting = "was still being merged or quantised"
                await computation.run(exchange, version, term, snapshot.holding.shard_buffer)
            if earlier and not await in_thread(lambda: earlier.equals(snapshot)):
                raise ValueError(
                    f"version {version} was published with other weights, which generators may have: "
                    "publish these under a new number on every rank"
                )
            snapshot.sample = await self._replicas.sample(snapshot.holding.shard_buffer)
            return seat, snapshot

        def late() -> str:
            if self.retention.stale(version):
                return f"version {version} needs a new run, and the store has not said whether one has begun"
            return f"version {version} {(trades and exchange.why_waiting()) or waiting}"

        async with contextlib.AsyncExitStack() as turn:
            seat, snapshot = await within(timeout, fill, late)
            await anyio.lowlevel.checkpoint_if_cancelled()
            ticket = self.tracking.begin(version)
            if snapshot is None:
                ticket.abandon()
                return ticket
            snapshot.holding.sent = ticket.sent
            if seat:
                self._seat(snapshot, seat)
                ticket.delivery.run, ticket.term = seat.run, seat.term
            self._scan(snapshot)
            if seat is None or seat.term == self.retention.term:
                self.retention.last = version
            self.snapshots.drop_replaced_by(snapshot)
            self.snapshots.all.append(snapshot)
            self.react()
            return ticket

    async def _formed(self) -> None:
        """Wait until every rank has joined, unless that can no longer happen."""
        self.exchange.awaited = set()
        await self.membership.confirm()
        if self.retention.broken:
            await self.membership.catch_up()  # a new run may have begun a moment ago
        await self.changed.until(
            lambda: self.exchange.board.term is not None or self.retention.broken or self.membership.error
        )

    async def _admit(self, version: int) -> Snapshot | None:
        """Check the version's number, and wait until there is room for it.

        Returns the snapshot that it repeats, if this rank still has that.
        """
        membership, earlier = self.membership, None
        await membership.confirm()
        if self._finished:
            raise RuntimeError("this publisher has called finish(), so it can publish no more")
        if self.retention.broken or self.retention.stale(version) or self._unseated_in is not None:
            # Only the store can say whether a new run has begun. A version that goes back needs one.
            with anyio.move_on_after(None if self.retention.stale(version) else 2 * membership.lease):
                await self.changed.until(
                    lambda: membership.error or (membership.store and not membership.roster.settling)
                )
            await membership.catch_up()
            membership.check()
        if self.retention.broken:
            # It is kept all the same: the run goes on if the ranks that are missing have only stalled.
            log.warning("version %d cannot become complete now: %s", version, self.tracking.why_broken())
            if self._reused(version):
                return None  # and the first attempt stays, for a repeat to be compared with
        elif self._interrupted(version):
            earlier = self.snapshots.get(self.retention.term, version)
        elif self.retention.stale(version):
            raise ValueError(f"versions must rise within a run, but {version} follows {self.retention.last}")
        for old in [s for s in self.snapshots.all if isinstance(s.holding, Live) and s is not earlier]:
            self.snapshots.all.remove(old)  # its bytes are the weights that have just changed
            old.let_go()
        await self.changed.until(lambda: self.snapshots.has_room(self._needed) or membership.error)
        membership.check()
        return earlier

    def _make_room(self, earlier: Snapshot | None) -> ShardBuffer | None:
        told = self._team.order.announced if self._team.order else None
        announced = None if told is None else Stamp(self.retention.run, told)
        shard_buffer = self.snapshots.make_room(lambda s: s is earlier or self._needed(s), announced)
        self._filling = [shard_buffer.buffer.id] if shard_buffer and shard_buffer.buffer else []
        return shard_buffer

    def _reused(self, version: int) -> bool:
        """Whether the broken run has used this number, so that nothing may take new weights for that version."""
        return self.retention.broken and self.retention.stale(version)

    def _interrupted(self, version: int) -> bool:
        """Whether a rank has stalled and returned since this version, so that callers were told to repeat it."""
        then, now, head = self._published_in.get(version), self._view, self.membership.roster.head
        if not (then and now and then.id != now.id and (then.run, then.term) == (now.run, now.term)):
            return False
        # One that is complete can be repeated only while there is a snapshot to compare with.
        stamp = Stamp(now.run, version)
        return head is None or head.stamp < stamp or any(s.stamp == stamp for s in self.snapshots.all)

    def _scan(self, snapshot: Snapshot) -> None:
        """Start the scan for changes, if some reader is likely to ask for them."""
        if not (self.snapshots.all and any(reader.wants_deltas for reader in self.serving.readers)):
            return
        previous = self.snapshots.all[-1]
        old, new = previous.holding, snapshot.holding
        follows = previous.term == snapshot.term and previous.version < snapshot.version
        if follows and isinstance(old, Frozen) and isinstance(new, Frozen) and old.layout is new.layout:
            step, loans = new.follow(old, previous.version)
            self._scans.start(step.scan, loans)

    async def finish(self) -> None:
        await self.membership.confirm()
        if self.tracking.last is None:
            raise RuntimeError("finish() needs a last version: publish one first")
        self._finished = True
        self.membership.recorder.note("finish")
        self.react()

    async def reconfigure(self, rank: int | None, world_size: int) -> None:
        async with self._turn:
            await self.membership.confirm()
            me = self.membership.me
            await self.membership.catch_up()
            if (rank, world_size) == (me.rank, me.world_size) and self._view and self._view.active:
                return  # a new term would void what the other ranks have published meanwhile
            # What waits for a term to form was cut for the old rank, and must not count in the new one.
            self._forget_unformed()
            await self.membership.update(rank=rank, world_size=world_size, reconfigured=me.reconfigured + 1)
            await self.membership.catch_up()

    def step(self) -> float:
        me, view = self.membership.me, None if self._stopped else self.membership.view
        if view and view.reconfigured[view.seats.index(me.id)] != me.reconfigured:
            view = None
        if view != self._view:
            self._enter(view)
        if view and view.active:
            self._adopt(view)
            current = [s for s in self.snapshots.all if s.term == view.term]
            held = tuple((s.version, s.holding.layout.digest) for s in current)
            samples = {s.version: s.sample for s in current if s.sample}
            self._team.report(Published(held, self._closing, self._finished, self._misses, samples))
            if self._counter and self._comparer:
                statuses = self._team.statuses
                self._comparer.observe(statuses)
                tally = self._counter.decide(time.monotonic(), statuses, self._comparer.manifests)
                self._team.announce(tally)
                for member, status in statuses.items():
                    if status.snapshots:
                        self._team.note_progress(member, view.run, status.snapshots[-1][0])
            if self._team.order:
                self.retention.hear(self._team.order, self.snapshots.all)
        self.exchange.board.follow(view.term if view and view.active else None, self._team.order)
        return min(self.tracking.observe(), self._counter.wake if self._counter else math.inf)

    def _forget_unformed(self) -> None:
        self.snapshots.all = [s for s in self.snapshots.all if s.term is not None]
        self.tracking.abandon_unformed()
        self._unseated_in = None

    def _enter(self, view: View | None) -> None:
        if view and self._unseated_in not in (None, view.term):
            self._forget_unformed()  # it was published for the run that this rank was in, and that has ended
        self._unseated_in = self._view.term if self._view and self.membership.view is None else None
        self.retention.enter(view, self.membership.roster.head, self.snapshots.all)
        fault_point("publisher.view_entered", view)
        self._team.enter(view if view and view.active else None)
        self._counter = self._comparer = None
        if view and self._team.leading:
            self._counter = Counter(view)
            self._comparer = Comparer(self.membership, view, self._team.tasks, self.react)

    def _adopt(self, view: View) -> None:
        """What was published while the other ranks were still joining belongs to the term that they form."""
        for snapshot in [s for s in self.snapshots.all if s.term is None]:
            self._seat(snapshot, view)
            self.snapshots.drop_replaced_by(snapshot)
        self.tracking.adopt(view)

    def _seat(self, snapshot: Snapshot, view: View) -> None:
        snapshot.seat(view.run, view.term)
        self._published_in = {snapshot.version: view}

    def _last_of(self, member: str) -> int | None:
        """The last version that a rank has published in this term, as far as this one knows."""
        if member == self.membership.me.id:
            return max((s.version for s in self.snapshots.all if s.term == self.retention.term), default=None)
        status = self._team.statuses.get(member)
        return status.snapshots[-1][0] if status and status.snapshots else None

    @property
    def _view(self) -> View | None:
        return self.retention.view

    @property
    def comparing(self) -> bool:
        return self._team.order is not None and self._team.order.comparing

    def _needed(self, snapshot: Snapshot) -> bool:
        team = self._team
        return self.retention.needed(snapshot, self.membership.roster, team.order, cut_off=bool(team.cut_off))

    def _announce(self) -> Txn | None:
        if self._view and self._counter and self._counter.head:
            return transactions.announce(self.membership.roster, TRAINER, self._view, self._counter.head)
        return None

    def readable(self) -> dict[Held, Readable]:
        return self.snapshots.readable()

    def statistics(self) -> Statistics:
        ticket, roster = self.tracking.last, self.membership.roster
        applied = {group: progress.applied for group, progress in dict(roster.progress).items()}
        return dataclasses.replace(
            super().statistics(),
            version=ticket.delivery.version if ticket else None,
            lags={group: lag(roster.head, applied.get(group)) for group in list(self.tracking.groups.live)},
            snapshot_bytes=sum(s.holding.layout.nbytes for s in list(self.snapshots.all) if s.holding.buffer),
        )

    async def deliver(self) -> None:
        if self._computes:  # to leave at once would fail the `publish` of ranks that are still trading
            await self.changed.until(self._traded)
        self._closing = True
        self.react()
        version = self.tracking.last.delivery.version if self.tracking.last else None
        with self.membership.recorder.operation("linger", version=version):
            if self.tracking.last and not self.tracking.groups.live and self.membership.me.world_size > 1:
                await self._await_comparison(self.tracking.last)
            await self.changed.until(lambda: self.membership.error or not self._outstanding())

    def _traded(self) -> bool:
        ticket, tally, term = self.tracking.last, self._team.order, self.exchange.board.term
        if ticket is None or term is None or ticket.term != term:
            return True
        limits = [] if tally is None else [tally.complete, (tally.floor or 0) - 1]
        return any(limit is not None and limit >= ticket.delivery.version for limit in limits)

    def _outstanding(self) -> bool:
        ticket, head, tally = self.tracking.last, self.membership.roster.head, self._team.order
        if ticket is None or not self.tracking.groups.live:
            return False
        if any(reader.reserving for reader in self.serving.readers):
            return True  # its group counts as having staged the version, but reads it only when it applies
        skipped = tally is not None and tally.floor is not None and tally.floor > ticket.delivery.version
        if not (ticket.complete or skipped or self.tracking.hopeless(ticket)):
            return True  # other ranks have yet to publish it
        if head is None or head.stamp.run != self.retention.run:
            return False
        if self._team.view is None and not head.closing:
            return False  # nobody can tell the groups to fetch
        if self._finished and ticket.complete and self._team.view and not head.finished:
            return head.stamp.version == ticket.delivery.version
        return bool(self.tracking.lacking(head.stamp))

    async def _await_comparison(self, ticket: Ticket) -> None:
        """The ranks that stay can serve a version later only if this one has had its replicas compared."""
        membership, team = self.membership, self._team

        def over() -> bool:
            cut_off = membership.error or team.cut_off or not membership.store
            return bool(cut_off or ticket.complete or self.tracking.hopeless(ticket))

        with anyio.move_on_after(_NEWS):
            await self.changed.until(over)
        await self.changed.until(lambda: over() or not self.comparing)
        if team.order and team.order.complete == ticket.delivery.version:
            await self.changed.until(lambda: over() or not team.view)

    async def stop(self) -> None:
        await self._team.tasks.stop()
        await self._scans.stop()
        await self.exchange.aclose()

    async def aclose(self, cause: BaseException | None) -> None:
        await super().aclose(cause)
        self.snapshots.all, self.retention.complete = [], None

    def layout(self, digest: bytes) -> ShardLayout | None:
        own = (s.holding.layout for s in self.snapshots.all if s.holding.layout.digest == digest)
        return next(own, self._replicas.manifests.get(digest))

    def find(self, read: Read) -> Lendable | Failure:
        if self.membership.error:
            return Failure(Fault.UNAVAILABLE, "it was dropped from the job")
        if read.strict and self.retention.supersedes(read.stamp, self.snapshots.all):
            return Failure(Fault.STALE, "it has published a newer version")
        for snapshot in self.snapshots.all:
            holding = snapshot.holding
            if snapshot.stamp == read.stamp and holding.layout.digest == read.digest:
                if isinstance(holding, Live) and not holding.readable():
                    holding.sent.tampered = True
                    self.changed.notify()
                    return CHANGED
                return holding
        self._misses += 1
        self.react()
        return Failure(Fault.GONE, "it no longer holds that version")

    def buffers(self) -> list[int]:
        return self._filling + [s.holding.buffer.id for s in self.snapshots.all if s.holding.buffer]
