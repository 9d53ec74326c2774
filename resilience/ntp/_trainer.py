"""One training rank, on the caller's thread."""

import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Self, TypeVar, TypeVarTuple

import anyio
import msgspec
import torch
import xxhash
from torch import nn

from transport import Closed, PeerLost
from transport._link import LEASE, Settings, check_seconds, registry
from transport._runtime import IoThread, fault_point

from .._collectives import CollectiveError
from .._errors import GroupChanged
from .._layout import Shard
from .._membership import TRAINING, MemberRecord, Stamp, Standing, new_id
from .._membership.store import check_url
from . import _arguments, _batches, _units
from ._epochs import Epoch
from ._goodput import GoodputMeter
from ._gradients import GradientSync
from ._joining import TrainingMembership
from ._pace import Pace
from ._phase import StepPhase
from ._place import Place
from ._regrouping import Chore, Regrouping
from ._state import Build, TrainingState
from ._step import Step
from ._units import Seat, Splits

T = TypeVar("T")
Args = TypeVarTuple("Args")
log = logging.getLogger("resilience")
_VOTES = 1 << 20  # so that their sum is exact
_ATTEMPTS = 8  # with the very same ranks, before their trouble counts as lasting


class Trainer:
    """One rank of one tensor-parallel replica. docs/ntp.md describes the arguments."""

    def __init__(
        self,
        url: str,
        splits: Splits,
        build: Build,
        *,
        degrees: Sequence[int],
        replica: int,
        rank: int | None,
        batch: int,
        shrink_batch: bool = False,
        min_degree: int = 1,
        start: int = 0,
        device: torch.device | str | None = None,
        overlap: bool = True,
        bucket_bytes: int = 25 << 20,
        power: Callable[[Pace], object] | None = None,
        power_cap: float = 1.3,
        backend: str | Sequence[str] = "auto",
        token: str | bytes | None = None,
        lease: float = LEASE,
        address: str | None = None,
        timeout: float = 600.0,
        linger: float = 30.0,
    ) -> None:
        check_url(url)
        _arguments.check(degrees, replica, rank, batch, min_degree, start, bucket_bytes)
        self._degrees = degrees = tuple(degrees)
        if not callable(build) or not (power is None or callable(power)):
            raise TypeError("build must be a function of a Place, and power a function of a Pace or None")
        self._url, self._address, self._cuts, self._build = url, address, _units.cuts(splits), build
        self._settings = Settings.checked(backend, token, lease, device)
        if name := registry.foreground_only(self._settings.backends):
            raise ValueError(
                f"backend {name!r} sends only while its process waits in a call, which a holder of state does not"
            )
        self._timeout, self._linger = check_seconds("timeout", timeout, 1), check_seconds("linger", linger)
        self._overlap, self._bucket_bytes, self._power, self._start = overlap, bucket_bytes, power, start
        cap = float(power_cap) if power else 1.0
        self._deal = functools.partial(
            _batches.deal, batch, degrees, cuts=self._cuts.values(), power_cap=cap, shrink=shrink_batch
        )
        self._dealt = self._deal(dict(enumerate(degrees)))
        shared = sorted(self._cuts.items()), degrees, batch, shrink_batch, min_degree, bucket_bytes, cap
        standing = Standing(xxhash.xxh3_64_digest(msgspec.msgpack.encode(shared)))
        self._me = MemberRecord(
            "", f"{TRAINING}{replica}", rank, degrees[replica], min_world_size=min_degree, standing=standing
        )
        self._replica = replica
        self._io: IoThread | None = None
        self._core: Regrouping | None = None
        self._state: TrainingState | None = None
        self._sync: GradientSync | None = None  # while an epoch runs
        self._epoch: Epoch | None = None
        self._listeners: list[Callable[..., object]] = []
        self._failures: tuple[list[str], int] = [], 0
        self._phase = StepPhase.REGROUPING
        self.steps = start
        """How many steps every replica has applied."""
        self.goodput = GoodputMeter()

    def __enter__(self) -> Self:
        """Returns once this rank has a seat and the job's state. For a spare, that is when it is needed."""
        if self._core:
            raise RuntimeError("this trainer has been entered already; make a new one to join again")
        settings, me = self._settings, msgspec.structs.replace(self._me, id=new_id())
        membership = TrainingMembership(self._url, settings.token, settings.lease, me, self._address)
        self._core = Regrouping(membership, settings, self._degrees, self._cuts, self._start, self._timeout)
        self._io = IoThread.acquire()
        try:
            self._call(self._core.join)
            self._regroup(self._core, "startup")
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        io, core = self._io, self._core
        if io is None or core is None or io.inherited:
            return

        async def hand_over() -> None:
            with anyio.move_on_after(self._linger):
                await core.hand_over()

        try:
            if error is None:
                io.call_blocking(hand_over)
        finally:
            self._io = self._sync = None
            io.call_blocking(lambda: core.leave(error), shield=True)
            if core.groups:
                core.groups.close()
            io.release()
            if self._power and self._epoch:
                self._power(Pace(1.0, 1.0, self.pace.batch))

    def step(self, function: Callable[[Step], object]) -> float:
        """Run `function`, and then the optimizer, on every replica or on none. Returns the global batch's loss.

        If a rank is lost on the way, the survivors regroup and `function` runs again.
        """
        if self._core is None or self._io is None:
            raise Closed("this trainer is not open: use it in a `with` block")
        core = self._core
        self.goodput.useful(self._dealt.share)  # the caller's own work since the last step
        if self._phase is not StepPhase.READY:  # If the last call raised, the others may be a step further.
            core.pending = None
        while True:
            if (self._phase is not StepPhase.READY or core.ended) and not self._regroup(core, "regrouping"):
                break
            try:
                self._attempt(core, function)
                break
            except BaseException as error:
                if not self._survives(core, error, CollectiveError):
                    raise
                self.goodput.charge("interrupted")
        self._apply(core)
        self.goodput.useful(self._dealt.share)
        return core.loss

    def on_regroup(self, callback: Callable[..., object]) -> None:
        """Call `callback(rank=, world_size=)` as each later epoch begins. It fits `Publisher.reconfigure`.

        The rank is None while this rank's replica takes no part.
        """
        self._listeners.append(callback)

    def shards(self) -> dict[str, list[Shard]]:
        """Views of this rank's weights, so that all ranks together give each element exactly once."""
        state, (index, count) = self._present, self._position
        mine = {id(t): name for name, t in list(state.distinct.items())[index::count]}
        found = {n: state.place.shards(mine[id(t)], t) for n, t in state.named.items() if id(t) in mine}
        return {name: shards for name, shards in found.items() if shards} or state.nothing()

    @property
    def model(self) -> nn.Module:
        return self._present.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._present.optimizer

    @property
    def place(self) -> Place:
        return self._present.place

    @property
    def degrees(self) -> tuple[int, ...]:
        """Each replica's present degree, which is 0 while it takes no part."""
        seating = self._epoch.seating if self._epoch else {}
        return tuple(len(seating.get(replica, ())) for replica in range(len(self._degrees)))

    @property
    def rank(self) -> int:
        """Among the ranks of all replicas."""
        return sum(self.degrees[: self._replica]) + self.place.rank

    @property
    def world_size(self) -> int:
        return sum(self.degrees)

    @property
    def pace(self) -> Pace:
        return self._dealt.paces[self._position[0]]

    @property
    def _present(self) -> TrainingState:
        if self._state is None:
            raise RuntimeError(
                "this trainer has no model: enter it first, or call step() to rejoin the others"
            )
        return self._state

    @property
    def _position(self) -> tuple[int, int]:
        """This replica's number among those that take part, and how many they are."""
        present = list(self._epoch.seating if self._epoch else range(len(self._degrees)))
        return present.index(self._replica), len(present)

    def _call(self, work: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        assert self._io is not None
        return self._io.call_blocking(lambda: work(*args))

    def _end_epoch(self, core: Regrouping, reason: str) -> None:
        async def end() -> None:
            core.end(reason)

        self._phase, self._sync = self._phase.to(StepPhase.REGROUPING), None
        self._call(end)

    def _attempt(self, core: Regrouping, function: Callable[[Step], object]) -> None:
        assert self._sync is not None
        assert self._epoch is not None
        self._phase = self._phase.to(StepPhase.COMPUTING)
        state, groups, index = self._present, self._sync.groups, self._position[0]
        samples = self._dealt.samples[index]
        weight = len(samples) / self._dealt.samples[-1].stop
        sync = functools.partial(self._sync.backward, weight=weight, overlap=self._overlap)
        with state.attempt():
            function(step := Step(self.steps, samples, state, groups, sync, first=index == 0))
        if step._loss is None:
            raise RuntimeError("the function given to step() must call step.backward(loss)")
        loss = step._loss.item() * weight  # on CUDA, this waits for the gradients
        groups.check()
        # Nobody applies before all have their gradients. So if one does, the others can, whatever fails next.
        self._phase = self._phase.to(StepPhase.VOTING)
        core.pending = Stamp(self._epoch.round, self.steps + 1)
        vote = self.steps % _VOTES + 1
        mine = [0.0 if state.seat.rank else loss, core.outgrown, vote]
        loss, outgrown, votes = groups.total(torch.tensor(mine, dtype=torch.float64))
        if votes != vote * self.world_size:  # A rank whose NCCL is aborted may pass on whatever it had.
            raise CollectiveError(f"not every rank has voted for step {self.steps}")
        core.loss = loss
        if outgrown:
            self._sync = None

    def _apply(self, core: Regrouping) -> None:
        fault_point("step.committed")
        state, self._phase = self._present, self._phase.to(StepPhase.APPLYING)
        try:
            state.apply(core.pending)
            if self._epoch and self._epoch.stamp.version == self.steps:
                state.contents()  # An optimizer whose state cannot move is refused now, not after a failure.
            core.pending, self.steps, self._failures = None, self.steps + 1, ([], 0)
            self._phase = self._phase.to(StepPhase.READY if self._sync else StepPhase.REGROUPING)
        except BaseException:
            state.stamp = self._state = self._sync = None
            self._phase = self._phase.to(StepPhase.REGROUPING)
            raise

    def _survives(self, core: Regrouping, error: BaseException, *expected: type[Exception]) -> bool:
        """End the epoch that an error has broken, and return whether to go on with another."""
        self._end_epoch(core, reason := core.ended or str(error))
        if not isinstance(error, expected):
            return False
        members = core.epoch.members if core.epoch else []
        self._failures = members, self._failures[1] + 1 if members == self._failures[0] else 1
        log.info("%s has lost its epoch: %s", core.membership.me.label, reason)
        if self._failures[1] >= _ATTEMPTS:
            self._failures = [], 0
            raise CollectiveError(
                f"{_ATTEMPTS} epochs of the same ranks have failed in a row, the last because {reason}; "
                "check the network between them, and that all make the same calls"
            ) from error
        return True

    def _regroup(self, core: Regrouping, cause: str) -> bool:
        """Begin a new epoch, or return False if the others have applied the step that is pending here."""
        self._end_epoch(core, "this rank has stopped to regroup")
        if self._state:
            self._state.settle()  # only now, since it waits for the collectives to end
        while (epoch := self._call(core.meet)) is not Chore.APPLY:
            self.goodput.charge(cause)
            if epoch is Chore.STAND_DOWN:
                for callback in self._listeners:
                    callback(rank=None, world_size=self.world_size or 1)
                continue
            try:
                self._begin(core, epoch)
                return True
            except BaseException as error:
                if not self._survives(core, error, CollectiveError, GroupChanged, PeerLost):
                    raise
            finally:
                self.goodput.charge(cause if cause == "startup" else "recovery")
        self.goodput.charge(cause)
        return False

    def _begin(self, core: Regrouping, epoch: Epoch) -> None:
        fault_point("epoch.beginning")
        members, me = epoch.seating[self._replica], core.membership.me
        seat = Seat(max(self._degrees), len(members), members.index(me.id))
        present, index = epoch.degrees, list(epoch.seating).index(self._replica)
        groups = self._call(core.form, epoch, index, seat.rank)
        for old in core.recovery.states:
            old.model.zero_grad()
        state = next((s for s in core.recovery.states if (s.stamp, s.seat) == (epoch.stamp, seat)), None)
        if state is None:
            initial = epoch.initial and index == 0
            state = TrainingState(
                self._build, Place(self._replica, seat, self._cuts, groups.model, initial=initial)
            )
            state.settle()
            self._call(core.fill, state, epoch)
        state.place._group = groups.model
        groups.connect()
        for callback in self._listeners:
            callback(rank=epoch.members.index(me.id), world_size=len(epoch.members))
        self._call(core.ready, state, epoch)

        self._state, self._epoch = state, epoch
        self.steps, self._dealt = epoch.stamp.version, self._deal(present)
        self._sync = GradientSync(
            state.gradients(), state.distinct, seat, min(present.values()), groups, self._bucket_bytes
        )
        log.info("%s goes on from step %d at degrees %s", me.label, self.steps, self.degrees)
        if self._power:
            self._power(self.pace)
        self._phase = self._phase.to(StepPhase.READY)
