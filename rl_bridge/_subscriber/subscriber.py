"""The generator's side."""

import contextlib
import inspect
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

import torch

from resilience import GroupChanged, LayoutError, RunFinished
from resilience._agreement import Offer
from resilience._membership import MemberRecord, new_id
from resilience._transfer import Target
from transport._link import LEASE, Settings
from transport._runtime import fault_point, within
from transport._runtime.recorder import DONE

from .._member import AsyncObject, Front, Joining, Statistics, check_label, seat, seconds, whole_number
from .._weights import Rename, Weights, renamer, repeatable, resolve
from .elastic_weights import GroupView, WeightOptions
from .staged import Destination, Staged
from .state import ApplyEvent
from .subscribing import Subscribing

S = TypeVar("S")


class Subscriber(AsyncObject[Subscribing]):
    """One generator rank. docs/api.md describes the arguments."""

    def __init__(
        self,
        url: str,
        weights: Weights | Callable[[GroupView], Weights],
        *,
        group: str | None = None,
        rank: int | None = 0,
        world_size: int = 1,
        backend: str | Sequence[str] = "auto",
        token: str | bytes | None = None,
        domain: str | None = None,
        lease: float = LEASE,
        rename: Rename | None = None,
        on_apply: Callable[[int], object] | None = None,
        on_group_change: Callable[[GroupView], object] | None = None,
        min_world_size: int | None = None,
        memory_limit: int | None = None,
        staging: bool = True,
        staging_device: torch.device | str | None = None,
        serve: bool = True,
        linger: float = 30.0,
        address: str | None = None,
        join_timeout: float | None = 60.0,
    ) -> None:
        position, world_size = seat(0 if rank is None else rank, world_size)
        check_label("group", group)
        check_label("domain", domain)
        if group is None and (world_size > 1 or rank is None):
            raise LayoutError(
                "group= is needed for more than one rank and for a spare: give all ranks one name"
            )
        for name, hook in ("on_apply", on_apply), ("on_group_change", on_group_change):
            if hook is not None and not callable(hook):
                raise TypeError(f"{name} must be a function, not {hook!r}")
        if inspect.iscoroutinefunction(on_group_change) or inspect.iscoroutinefunction(weights):
            raise TypeError("on_group_change and a weights function run on a thread, so they cannot be async")
        renaming = renamer(rename)
        given: Target | Callable[[GroupView], Weights]
        if callable(weights) and not isinstance(weights, torch.nn.Module):
            given = weights
            floor = whole_number("min_world_size", 1 if min_world_size is None else min_world_size, 1)
            if rank is not None and floor > world_size:
                raise LayoutError(f"min_world_size={floor} is more than world_size={world_size}")
        elif rank is None or min_world_size not in (None, world_size):
            raise LayoutError("a spare and min_world_size= need an elastic group: pass a function as weights")
        else:
            weights = repeatable(weights)
            given, floor = Target(weights, resolve(weights, rename=renaming), position, world_size), None

        fixed = given if isinstance(given, Target) else None
        self._declared = declared = (rank if rank is None else position, world_size)
        self._group = team = group or f"generator-{new_id()[:8]}"
        device = fixed.device if fixed and staging_device is None else staging_device
        settings = Settings.checked(backend, token, lease, device)
        joining = Joining(url, settings, join_timeout, address, linger)
        staged_on = None if staging_device is None else settings.device
        limit = None if memory_limit is None else whole_number("memory_limit", memory_limit)
        own_device = Settings.checked().device
        options = WeightOptions(
            given, renaming, on_group_change, limit, staged_on, own_device, staging, serve
        )

        def make() -> Subscribing:  # no `self` in here: that cycle would keep the weights alive
            me = MemberRecord(new_id(), team, *declared, domain=domain, min_world_size=floor)
            return Subscribing(joining, me, options)

        self._front = Front("subscriber", make)
        self._front.attendance = settings.attendance
        self._destination = Destination(self._front, fixed, renaming, on_apply)

    @property
    def group(self) -> str:
        return self._group

    @property
    def rank(self) -> int | None:
        """In the layout that was last applied. None for a spare that has not had a seat."""
        return self._target.rank if self._target else self._declared[0]

    @property
    def world_size(self) -> int:
        return self._target.world_size if self._target else self._declared[1]

    @property
    def weights(self) -> Any:
        """As they were given, or as the weights function returned them. None until it has been applied."""
        return self._target.weights if self._target else None

    @property
    def version(self) -> int | None:
        """What the weights hold. None before the first apply, after one that failed, and after `invalidate`."""
        stamp = self._front.last.applying.stamp if self._front.last else None
        return stamp.version if stamp else None

    @property
    def usable(self) -> bool:
        """Whether, as far as this rank has heard, the whole group is there and holds `version`."""
        return self._front.last is not None and self._front.last.usable

    @property
    def _target(self) -> Target | None:
        return self._destination.target

    async def __aiter__(self) -> AsyncIterator[int]:
        """Sync again and again, until the trainer has called `finish()`."""
        with contextlib.suppress(RunFinished):
            while True:
                yield await self.sync()

    async def fetch(self, min_version: int | None = None, *, timeout: float | None = None) -> Staged:
        """Stage the newest complete version, while the weights stay as they are."""
        deadline = _Deadline(min_version, timeout)
        while not deadline.met_by(staged := await self._ask(deadline)):
            staged.discard()
        return staged

    async def sync(self, min_version: int | None = None, *, timeout: float | None = None) -> int:
        """Fetch and apply, and return the version."""
        deadline = _Deadline(min_version, timeout)
        while True:
            staged = await self._ask(deadline)
            try:
                await staged.apply()  # even an older one than was asked for, since other ranks may apply it
            except GroupChanged:
                if staged._written or not self._front.core.may_skip(staged._offer):
                    raise
                continue
            except BaseException:
                self._front.soon(self._front.core.take_back, staged._offer)
                raise
            if deadline.met_by(staged):
                return staged.version

    async def poll(self) -> Staged | None:
        """Fetch in the background from now on. The nth call gives the same answer on every rank of the group."""
        return await self._poll(lambda staged: staged)

    def invalidate(self) -> None:
        """Say that the weights were discarded or overwritten, so that the next sync writes them again."""
        if core := self._front.last:
            core.applying.note(ApplyEvent.INVALIDATE)
            self._front.soon(core.invalidated)

    def statistics(self) -> Statistics:
        return (self._front.last or self._front.core).statistics()

    async def _poll(self, wrap: Callable[[Staged], S]) -> S | None:
        """`wrap` runs in here, since Ctrl-C in a call after this one would leave the offer open and unseen."""
        core = self._front.core
        undo: list[Callable[[], None]] = []

        async def poll() -> S | None:
            if offer := core.abandoned():
                undo.append(lambda: core.unsettled.watch(None))
            else:
                offer = await core.poll()
                undo.append(lambda: core.take_back(offer))
            return wrap(self._stage(offer)) if offer else None

        try:
            staged = await self._front.call(poll)
            fault_point("poll.returning", staged)
            return staged
        except BaseException:  # Ctrl-C or a cancellation, which may come after the work is done
            for step in undo:
                self._front.soon(step)
            raise

    def _stage(self, offer: Offer) -> Staged:
        core = self._front.core
        staged = Staged(self._destination, offer, core.rounds.current)
        core.unsettled.watch(staged)
        return staged

    async def _ask(self, deadline: "_Deadline") -> Staged:
        core = self._front.core
        if self._destination.in_hook is not None and self._destination.in_hook == self._front.task():
            raise RuntimeError("on_apply cannot call fetch or sync: the group waits for it to return first")

        taken: list[Offer] = []

        async def ask() -> Staged:
            taken.append(await core.ask(deadline.min_version))
            return self._stage(taken[0])

        def late() -> str:
            least = deadline.min_version
            wanted = "a new version" if least is None else f"version {least} or later"
            return f"{core.membership.me.label} did not get {wanted}: {core.why_waiting()}"

        recorder = core.membership.recorder
        try:
            with recorder.operation("ask", version=deadline.min_version) as event:
                try:
                    return await self._front.attend(lambda: within(deadline.left(), ask, late))
                except RunFinished as finished:
                    recorder.end(event, finished, DONE)
                    raise
        except BaseException:  # Ctrl-C or a cancellation, which may come after the work is done
            if taken:
                self._front.soon(core.take_back, taken[0])
            raise


class _Deadline:
    """The arguments of one `fetch` or `sync`, which may take several rounds."""

    def __init__(self, min_version: int | None, timeout: float | None) -> None:
        self.min_version = None if min_version is None else whole_number("min_version", min_version)
        self._timeout, self._started = seconds("timeout", timeout), time.monotonic()

    def left(self) -> float | None:
        return self._timeout and max(0.0, round(self._timeout - (time.monotonic() - self._started), 2))

    def met_by(self, staged: Staged) -> bool:
        return self.min_version is None or staged.version >= self.min_version
