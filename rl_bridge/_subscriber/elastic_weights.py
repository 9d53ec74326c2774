"""Which tensors a generator rank fills in each epoch of its group."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch._C._distributed_c10d import Store

from resilience._membership import Cause, MeetingStore, Membership, Reason, View
from resilience._transfer import MemoryPlace, Target, free_memory
from transport._runtime import finished

from .._weights import Renamer, Weights, repeatable, resolve

T = TypeVar("T")
log = logging.getLogger("rl_bridge")


@dataclass(frozen=True)
class GroupView:
    """One epoch of a group, from one of its ranks."""

    rank: int
    world_size: int
    epoch: int
    store: Store
    """Empty at each epoch, for forming a process group. Its waits raise `GroupChanged` when the epoch ends."""
    reason: str = ""


@dataclass(frozen=True)
class WeightOptions:
    """The subscriber's arguments that decide its destinations, their staging, and who may read them."""

    weights: Target | Callable[[GroupView], Weights]
    rename: Renamer | None
    on_group_change: Callable[[GroupView], object] | None
    memory_limit: int | None
    staging_device: torch.device | None
    caller_device: torch.device
    staging: bool
    serve: bool


class ElasticWeights:
    """Calls the weights function and `on_group_change` for each epoch, and keeps that epoch's destinations."""

    def __init__(self, membership: Membership, options: WeightOptions) -> None:
        self._membership, self.options = membership, options
        self._target: Future[Target] = Future()
        self._told: Future[None] | None = None
        self._served = False

    def enter(self, view: View | None, applied: Target | None) -> None:
        """`view` is None when this rank has lost its seat."""
        options, membership = self.options, self._membership
        self._target = Future()
        if view is None:
            return

        def ended() -> str | None:
            now = membership.view
            return None if now and now.id == view.id else f"epoch {view.epoch} of the group has ended"

        rank, size = view.members.index(membership.me.id), len(view.members)
        seen = GroupView(rank, size, view.epoch, MeetingStore(membership, view.id, ended), view.reason)
        if self._served and options.on_group_change:
            tell = functools.partial(_tell, options.on_group_change, seen)
            self._told = _on_own_thread(tell, options.caller_device, after=self._told)
        self._served |= view.active
        if not view.active:
            return
        if isinstance(options.weights, Target):
            self._target.set_result(options.weights)
        elif problem := self._shortage(applied, size):
            reason = Reason(Cause.NO_ROOM, f"was dropped with its group: at {size} ranks, {problem}")
            membership.tasks.start(membership.expel, view.members, reason)
        else:
            # After the callback, which might otherwise abort the process group that this forms.
            build = functools.partial(_build, options.weights, options.rename, seen)
            self._target = _on_own_thread(build, options.caller_device, after=self._told)

    def close(self) -> None:
        """Let go of the caller's weights."""
        self.options = replace(self.options, weights=lambda view: {}, on_group_change=None)

    async def target(self) -> Target:
        future = self._target
        await finished(future)
        return future.result()

    def place(self, target: Target) -> MemoryPlace:
        if target.place is None:
            nbytes = target.layout.nbytes if self.options.staging else 0
            target.place = MemoryPlace.beside(target.device, nbytes, self.options.staging_device)
        return target.place

    def _shortage(self, applied: Target | None, size: int) -> str | None:
        """Why the shard of a group that has shrunk to `size` ranks cannot be allocated, or None if it can."""
        if applied is None or size >= applied.world_size:
            return None
        nbytes, device = applied.layout.nbytes * applied.world_size // size, applied.device
        shard, limit = f"the larger shard of about {nbytes / 2**20:.1f} MiB", self.options.memory_limit
        if limit is not None and nbytes > limit:
            return f"{shard} does not fit in memory_limit={limit} bytes"
        copies, free = 2 if self.place(applied).device == device else 1, free_memory(device)
        if free is not None and copies * nbytes > free:
            return f"{shard} and its staging do not fit in the {free >> 20} MiB free on {device}"
        return None


def _on_own_thread(
    function: Callable[[], T], device: torch.device, after: Future[Any] | None = None
) -> Future[T]:
    """For the caller's code, which may be stuck on a dead peer for long: nothing ever joins this thread."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            if after:
                with contextlib.suppress(TimeoutError):
                    after.exception(timeout=1.0)
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rl-bridge-callback", daemon=True).start()
    return future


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
