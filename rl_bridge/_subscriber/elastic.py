"""What an elastic group's weights function is given, and how it is called."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from torch._C._distributed_c10d import Store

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
    free = _free_memory(device)
    if free is not None and copies * nbytes > free:
        return (
            f"the larger shard of {size} and its staging do not fit in the {free >> 20} MiB free on {device}"
        )
    return None


def _free_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    if device.type != "cpu":
        return None
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # no container, or one without a limit
        group = Path("/sys/fs/cgroup")
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(stat["anon"]) - int(stat["shmem"]))
    return free
