"""What a process holds, and what a job leaves behind."""

import ctypes
import gc
import logging
import os
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from rl_bridge._tools.bench.memory import release_free_memory


class Usage(NamedTuple):
    descriptors: int
    threads: int
    mib: float
    objects: int

    def exceeds(self, before, slack):
        return any(now > then + allowed for now, then, allowed in zip(self, before, slack, strict=True))


class _Mallinfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def _allocated_kib():
    """In use from malloc and from Python's own allocator, whose blocks have about 64 bytes."""
    info = ctypes.CFUNCTYPE(_Mallinfo)(("mallinfo2", ctypes.CDLL(None)))()
    return (info.used + info.mapped + 64 * sys.getallocatedblocks()) >> 10


def usage(fragmented=False):
    """Of this process. Thousands of short-lived tensors leave a heap `fragmented`, with holes that stay resident."""
    descriptors, threads = len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
    gc.collect()
    release_free_memory()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    private, shared = (int(status[field].split()[0]) for field in ("RssAnon", "RssShmem"))
    kib = shared + (_allocated_kib() if fragmented else private)
    kinds = Counter(type(thing).__name__ for thing in gc.get_objects())
    logging.getLogger("chaos").info("holds %s", kinds.most_common(20))
    return Usage(descriptors, threads, round(kib / 1024, 1), kinds.total())


def descriptors(pid):
    return sorted(os.path.realpath(path).rpartition("/")[2] for path in Path(f"/proc/{pid}/fd").iterdir())


def stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def litter(folder, expected_pids):
    """The run has /dev/shm, System V IPC and process ids to itself, so whatever is there is its own."""
    found = [str(path) for place in (folder, "/dev/shm") for path in Path(place).iterdir()]
    found += [f"System V segment {line}" for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return found + [f"process {psutil.Process(pid)}" for pid in psutil.pids() if pid not in expected_pids]
