"""Which tensors a generator rank fills in each epoch of its group."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace

import torch

from resilience._membership import Cause, MeetingStore, Membership, Reason, View
from resilience._transfer import MemoryPlace, Target
from transport._runtime import finished

from .._weights import Renamer, Weights, repeatable, resolve
from .elastic import GroupView, on_own_thread, shortage

log = logging.getLogger("rl_bridge")


@dataclass(frozen=True)
class Shape:
    """The subscriber's arguments that decide its destinations and their staging."""

    weights: Target | Callable[[GroupView], Weights]
    rename: Renamer | None
    on_group_change: Callable[[GroupView], object] | None
    memory_limit: int | None
    staging_device: torch.device | None
    caller_device: torch.device
    staging: bool


class Shaping:
    """Calls the weights function and `on_group_change` for each epoch, and keeps that epoch's destinations."""

    def __init__(self, membership: Membership, shape: Shape) -> None:
        self._membership, self._shape = membership, shape
        self._target: Future[Target] = Future()
        self._told: Future[None] | None = None
        self._served = False

    def enter(self, view: View | None, applied: Target | None) -> None:
        """`view` is None when this rank has lost its seat."""
        shape, membership = self._shape, self._membership
        self._target = Future()
        if view is None:
            return

        def ended() -> str | None:
            now = membership.view
            return None if now and now.id == view.id else f"epoch {view.epoch} of the group has ended"

        rank, size = view.members.index(membership.me.id), len(view.members)
        seen = GroupView(rank, size, view.epoch, MeetingStore(membership, view.id, ended), view.reason)
        if self._served and shape.on_group_change:
            tell = functools.partial(_tell, shape.on_group_change, seen)
            self._told = on_own_thread(tell, shape.caller_device, after=self._told)
        self._served |= view.active
        if not view.active:
            return
        if isinstance(shape.weights, Target):
            self._target.set_result(shape.weights)
        elif problem := self._shortage(applied, size):
            reason = Reason(Cause.NO_ROOM, f"was dropped with its group: at {size} ranks, {problem}")
            membership.tasks.start(membership.expel, view.members, reason)
        else:
            # After the callback, which might otherwise abort the process group that this forms.
            build = functools.partial(_build, shape.weights, shape.rename, seen)
            self._target = on_own_thread(build, shape.caller_device, after=self._told)

    def close(self) -> None:
        """Let go of the caller's weights."""
        self._shape = replace(self._shape, weights=lambda view: {}, on_group_change=None)

    async def target(self) -> Target:
        future = self._target
        await finished(future)
        return future.result()

    def place(self, target: Target) -> MemoryPlace:
        if target.place is None:
            nbytes = target.layout.nbytes if self._shape.staging else 0
            target.place = MemoryPlace.beside(target.device, nbytes, self._shape.staging_device)
        return target.place

    def _shortage(self, applied: Target | None, size: int) -> str | None:
        if applied is None or size >= applied.world_size:
            return None
        copies = 2 if self.place(applied).device == applied.device else 1
        estimate = applied.layout.nbytes * applied.world_size // size
        return shortage(estimate, copies, applied.device, self._shape.memory_limit)


def _tell(callback: Callable[[GroupView], object], view: GroupView) -> None:
    try:
        callback(view)
    except Exception:
        log.exception("on_group_change failed")


def _build(function: Callable[[GroupView], Weights], rename: Renamer | None, view: GroupView) -> Target:
    try:
        weights = repeatable(function(view))
        target = Target(weights, resolve(weights, rename=rename), view.rank, view.world_size)
    except Exception:
        raise
    except BaseException as error:  # on the I/O thread, SystemExit would end every member of this process
        raise RuntimeError(f"the weights function raised {error!r}") from error
    target.keeps = view  # a process group does not keep a Python store alive by itself
    return target
