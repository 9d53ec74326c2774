"""What an elastic group's weights function is given, and how it is called."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._C._distributed_c10d import Store

from resilience._transfer import free_memory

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


def on_own_thread(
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


def shortage(nbytes: int, copies: int, device: torch.device, limit: int | None) -> str | None:
    """Why `copies` of a shard of this size cannot be allocated, or None if they can."""
    size = f"about {nbytes / 2**20:.1f} MiB"
    if limit is not None and nbytes > limit:
        return f"the larger shard of {size} does not fit in memory_limit={limit} bytes"
    free = free_memory(device)
    if free is not None and copies * nbytes > free:
        return (
            f"the larger shard of {size} and its staging do not fit in the {free >> 20} MiB free on {device}"
        )
    return None
