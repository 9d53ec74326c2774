"""A training rank on the I/O thread: it posts its standing, waits for the others, and ends a broken epoch."""

import enum
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

import anyio
from msgspec.structs import replace

from transport._link import Settings, sockets
from transport._runtime import async_fault_point, fault_point, unless, within

from .._errors import GroupChanged, RunFinished, ShardLost
from .._membership import Cause, MeetingStore, Membership, Reason, Stamp, Standing, farewell, transactions
from .._membership.store import Txn
from . import _epochs
from ._epochs import Epoch, Scene
from ._groups import ProcessGroups
from ._recovery import Recovery
from ._state import TrainingState
from ._units import FusedSplit

log = logging.getLogger("resilience")


class Chore(enum.Enum):
    """What a rank must do before it can join the next epoch."""

    APPLY = enum.auto()  # its pending step, since another rank has
    STAND_DOWN = enum.auto()  # its replica takes no part any more


class Regrouping:
    """A rank's way from one epoch to the next. Between calls, the caller's thread sets `pending` and `loss`."""

    def __init__(
        self,
        membership: Membership,
        settings: Settings,
        degrees: Sequence[int],
        cuts: Mapping[str, FusedSplit | None],
        start: int,
        timeout: float,
    ) -> None:
        self.membership, self.recovery = membership, Recovery(membership, settings)
        self.epoch: Epoch | None = None
        self.groups: ProcessGroups | None = None
        self.ended: str | None = None  # why the epoch is over
        self.outgrown = False  # ranks have come that the epoch lacks
        self.pending: Stamp | None = None
        self.loss = 0.0
        self._degrees, self._cuts, self._start, self._timeout = degrees, cuts, start, timeout
        self._device = settings.device
        self._standing = membership.me.standing or Standing(b"")
        self._started = self._running = self._seated = False
        self._seated_in = 0  # the last round; nobody can have trained in it without this rank
        self._formed_on: object = None
        self._watched: object = None
        membership.on_change, membership.on_return = self._watch, self._returned

    async def join(self) -> None:
        await within(
            self._timeout, self.membership.join, lambda: f"cannot join the job: {self.membership.outage}"
        )

    async def meet(self) -> Epoch | Chore:
        """The next epoch with a seat for this rank, or what it must do first."""
        await async_fault_point("regrouping.meeting")
        self.end("this rank has stopped to regroup")
        membership, posted = self.membership, False
        waiting: object = None
        since = time.monotonic()
        while True:
            membership.check()
            scene = self._scene()
            self._started = scene.started
            if self.pending and (applied := scene.applied(self.pending)):
                self.loss = _epochs.loss_of(applied)
                return Chore.APPLY
            if self._seated and not scene.seats(membership.me.id):
                self._seated = False
                return Chore.STAND_DOWN
            if self._superseded(scene):
                posted = posted and not self.recovery.states  # its record must not offer them any longer
                self.recovery.keep_only()
                self.pending = None
            if not self.recovery.states and scene.finished():
                raise RunFinished("the other training ranks have finished")
            if not posted or (self._standing.round, self._standing.meeting) != (scene.round, scene.meeting):
                posted = True
                await within(
                    None if scene.started else self._timeout,
                    functools.partial(self._post, scene),
                    lambda: f"training cannot begin: {membership.outage}",
                )
                continue
            late = [] if scene.running == scene.round else scene.late()
            obstacle = self._obstacle(scene, late)
            if obstacle is None:
                return self._begin(scene.epoch(self._start))
            if (obstacle, membership.store) != waiting:  # nobody is to blame for the time without a store
                waiting, since = (obstacle, membership.store), time.monotonic()
                log.info("%s is waiting: %s", membership.me.label, obstacle)
            elif time.monotonic() > since + self._timeout:
                if not scene.started:
                    raise TimeoutError(f"training cannot begin: {obstacle} (timeout={self._timeout:g} s)")
                if self.recovery.states:  # a spare is in no position to judge those who are training
                    # One attempt, since a verdict must not outlast an outage of the store.
                    why = f"kept the other training ranks waiting for {self._timeout:g} s"
                    await membership.try_to_expel(late, Reason(Cause.STUCK, why))
            await async_fault_point("regrouping.waiting")
            await membership.changed.wait(1.0)

    async def form(self, epoch: Epoch, replica: int, rank: int) -> ProcessGroups:
        """`replica` counts among those that take part."""

        def ended() -> str | None:
            return self.ended if self.epoch is epoch else "its epoch has ended"

        def store(scope: str) -> MeetingStore:
            return MeetingStore(self.membership, epoch.view_id, ended, epoch.scope + scope)

        degrees, host = list(epoch.degrees.values()), sockets.parse(self.membership.me.address)[0]
        self.groups = ProcessGroups(store, degrees, replica, rank, self._device, host, self._timeout)
        return self.groups

    async def fill(self, state: TrainingState, epoch: Epoch) -> None:
        fault_point("regrouping.filling")
        try:
            await self._while_it_lasts(lambda: self.recovery.fill(state, epoch))
        except BaseException:
            state.stamp = None
            raise
        # The old state stays until all have theirs, since it may be the only copy of some.
        state.stamp = epoch.stamp
        older = [s for s in self.recovery.states if s.stamp == state.stamp and s is not state]
        self.recovery.states = [*older, state]

    async def ready(self, state: TrainingState, epoch: Epoch) -> None:
        """Return when every rank has its state."""
        membership = self.membership

        def late() -> list[str]:
            standings = ((i, (m := membership.roster.members.get(i)) and m.standing) for i in epoch.members)
            return [i for i, s in standings if not (s and s.ready and s.round == epoch.round)]

        def sweep() -> Txn | None:
            return transactions.sweep(membership.roster, epoch.view_id, epoch.scope)

        async def wait() -> None:
            while membership.me.id == epoch.members[0] and sweep():
                await membership.write(sweep)
            self._standing = replace(self._standing, ready=len(epoch.members))
            await membership.update(standing=self._standing)
            fault_point("regrouping.ready")
            await membership.changed.until(lambda: not late())

        await self._while_it_lasts(wait)
        fault_point("regrouping.all_ready")
        self._started = self._running = True
        self.recovery.keep_only(state)

    def end(self, reason: str) -> None:
        if self.epoch and not self.ended:
            self.ended = reason
            self.membership.changed.notify()
        if self.groups:
            self.groups.abort(self.ended or reason)

    async def hand_over(self) -> None:
        """Stay as a source until the others train without this rank, or are leaving too."""
        self.end("this rank is leaving")
        if self.membership.error or not self.recovery.states:
            return
        self.pending = None
        await self._post(self._scene(), leaving=True)
        membership = self.membership

        async def until(done: Callable[[Scene], bool]) -> None:
            await membership.changed.until(lambda: membership.error or done(self._scene()))

        await until(
            lambda scene: not (scene.staying or membership.roster.settling) or scene.running > self._seated_in
        )
        if not (membership.error or self._scene().staying):
            # No rank returns while a record of this job is left to mislead the next one that it enters.
            await membership.update(standing=Standing(self._standing.setup))
            await until(lambda scene: not any(s.started for s in scene.standings.values()))

    async def leave(self, cause: BaseException | None) -> None:
        await async_fault_point("regrouping.leaving")
        self.end("this rank is leaving")
        await self.membership.leave(farewell(cause))
        self.recovery.keep_only()

    def _returned(self) -> None:
        """The others may have trained on and then died, so whatever this rank holds counts as superseded."""
        self.end("this rank was silent for its whole lease")
        self._seated_in, self._standing = -1, Standing(self._standing.setup)
        self.membership.me = replace(self.membership.me, standing=self._standing)

    def _scene(self) -> Scene:
        return Scene(self.membership.roster, self._degrees, self._standing.setup, started=self._started)

    def _superseded(self, scene: Scene) -> bool:
        """State that training has gone past would be a silent rollback if it were ever used."""
        states = self.recovery.states
        stamp = states[0].stamp if states else None
        return scene.running > self._seated_in or stamp is None or (scene.newest or stamp) > stamp

    def _obstacle(self, scene: Scene, late: list[str]) -> str | None:
        roster = self.membership.roster
        if late:
            return f"these have not stopped to regroup: {', '.join(sorted(map(roster.label, late))[:8])}"
        if scene.running == scene.round:
            return "the others are training, and it has no seat among them yet"
        if scene.started and not roster.settling and (what := _epochs.unheld(self._cuts, scene.holders())):
            lost = [roster.fate(i) for i, member in roster.departed.items() if member.standing][-4:]
            step = f" as of step {scene.newest.version}" if scene.newest else ""
            raise ShardLost(
                f"no live rank holds {what}{step}, so training cannot go on ({'; '.join(lost)}). "
                "Start all ranks again from a checkpoint"
            )
        seated = scene.seats(self.membership.me.id)
        return scene.obstacle() or (None if seated else "it is a spare, or its replica is below min_degree")

    async def _post(self, scene: Scene, *, leaving: bool = False) -> None:
        states = self.recovery.states
        self._standing = Standing(
            self._standing.setup,
            max(self._standing.round + 1, scene.round),
            scene.meeting,
            self._started,
            states[0].stamp if states else None,
            None if math.isnan(self.loss) else self.loss,
            tuple(state.seat[1:] for state in states),
            self.pending,
        )
        await self.membership.update(standing=self._standing, leaving=leaving)
        fault_point("regrouping.posted")

    def _begin(self, epoch: Epoch) -> Epoch:
        self.epoch, self.groups, self.ended, self.pending = epoch, None, None, None
        self.loss, self.outgrown, self._running, self._seated = epoch.loss, False, False, True
        self._formed_on, self._seated_in = self.membership.store, epoch.round
        if epoch.initial:
            self.recovery.keep_only()
        return epoch

    def _watch(self) -> None:
        membership, epoch = self.membership, self.epoch
        seen = membership.store, membership.roster.structure, membership.error, epoch
        if epoch is None or self.ended or seen == self._watched:
            return
        self._watched = seen
        if reason := (membership.error and str(membership.error)) or _epochs.ended(membership.roster, epoch):
            self.end(reason)
        elif not self._running:
            scene = self._scene()
            # A new view takes the old one's keys with it, though the rank that caused it starts no new round.
            expected = self._formed_on, epoch.round, epoch.meeting
            changed = (membership.store, max(scene.round, epoch.round), scene.meeting) != expected
            if changed and scene.running != epoch.round:
                self.end("the members changed while the epoch was forming")
        if not membership.roster.settling:
            self.outgrown = _epochs.seating(membership.roster, len(self._degrees)) != epoch.seating

    async def _while_it_lasts(self, work: Callable[[], Awaitable[None]]) -> None:
        with anyio.move_on_after(self._timeout):
            if await unless(lambda: self.membership.changed.until(lambda: self.ended), work):
                return
        self.end(f"the ranks were not ready within {self._timeout:g} s")  # `meet` finds out who is to blame
        raise GroupChanged(self.ended)
