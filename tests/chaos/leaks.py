"""What a process holds, and what a job leaves behind."""

import gc
import logging
import os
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


def usage():
    """Of this process. Memory that the allocator merely keeps for reuse does not count."""
    descriptors, threads = len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
    gc.collect()
    release_free_memory()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    kib = sum(int(status[field].split()[0]) for field in ("RssAnon", "RssShmem"))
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
