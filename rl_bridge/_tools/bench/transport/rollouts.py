"""Rollouts from several processes to one: through an inbox, and through Ray's queue."""

import ctypes
import fcntl
import importlib.util
import os
import site
import socket
import statistics
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from .... import blocking
from ...procs import ChildError, Parent, gather
from ..harness import Bench, sleep_until

SENDERS = 4
_NAMES, _ELEMENTS = ("tokens", "logprobs", "mask"), 2048  # 8 KiB each
_NOISE = np.random.default_rng(0).integers(1 << 31, size=1 << 16, dtype=np.int32)
# From each sender in a round, which then takes about half a second.
_ITEMS = {"inbox": 1000, "ray_queue": 100}
_NOTICE = 0.05
_CLONE_NEWUSER, _CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x10000000, 0x40000000, 0x8914, 1
Arrays = dict[str, NDArray[np.int32]]


class FanIn(msgspec.Struct):
    name: str
    rates: list[float] = []  # Items a second, in each round.
    absent: str | None = None

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def _item(sender: int, number: int) -> Arrays:
    start = (sender * 9973 + number) % 50_000
    return {name: _NOISE[start + 5000 * place :][:_ELEMENTS] for place, name in enumerate(_NAMES)}


def _digest(arrays: Arrays) -> list[int]:
    return [xxhash.xxh3_64_intdigest(arrays[name].data) for name in _NAMES]


def _consume(items: Iterator[tuple[Arrays, list[int]]], numbers: range) -> float:
    """Take one round, and return when it ended. Every item is hashed as it comes, and checked afterwards."""
    got: list[list[object]] = [[] for _ in range(SENDERS)]
    for _ in range(SENDERS * len(numbers)):
        arrays, (sender, number) = next(items)
        got[sender].append((number, _digest(arrays)))
    end = time.monotonic()
    if got != [[(number, _digest(_item(sender, number))) for number in numbers] for sender in range(SENDERS)]:
        raise ChildError("rollouts came with wrong bytes, or out of order")
    return end


def _rounds(name: str, rounds: int) -> list[range]:
    """The first is a warm-up."""
    return [range(index * _ITEMS[name], (index + 1) * _ITEMS[name]) for index in range(rounds + 1)]


def inbox(bench: Bench) -> FanIn:
    bench.progress("inbox")
    with bench.job() as url:
        ends = [bench.supervisor.start("the inbox", _get, url, bench.rounds)]
        ends += [bench.supervisor.start(f"outbox {n}", _put, url, n, bench.rounds) for n in range(SENDERS)]
        rates = []
        for numbers in _rounds("inbox", bench.rounds):
            gather(ends)
            at = time.monotonic() + _NOTICE
            for end in ends:
                end.send(at)
            rates.append(SENDERS * len(numbers) / (ends[0].recv(float) - at))
    return FanIn("inbox", rates[1:])


def _get(parent: Parent, url: str, rounds: int) -> None:
    def items() -> Iterator[tuple[Arrays, list[int]]]:
        while item := box.get():
            yield {name: tensor.numpy() for name, tensor in item.tensors.items()}, item.meta

    torch.set_num_threads(1)
    with blocking.Inbox(url, "rollouts") as box:
        for numbers in _rounds("inbox", rounds):
            parent.send(None)
            parent.recv()
            parent.send(_consume(items(), numbers))


def _put(parent: Parent, url: str, sender: int, rounds: int) -> None:
    torch.set_num_threads(1)
    with blocking.Outbox(url, "rollouts", group=f"gen-{sender}") as outbox:
        for numbers in _rounds("inbox", rounds):
            items = [{name: torch.from_numpy(a) for name, a in _item(sender, n).items()} for n in numbers]
            parent.send(None)
            sleep_until(parent.recv(float))
            for item, number in zip(items, numbers, strict=True):
                outbox.put(item, version=0, meta=[sender, number])
            outbox.flush()


def ray_queue(bench: Bench) -> FanIn:
    bench.progress("ray_queue")
    if importlib.util.find_spec("ray") is None:
        return FanIn("ray_queue", absent="pip install ray")
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        try:
            env = ray_environment(home)
            driver = bench.supervisor.start("Ray's driver", _drive_ray, home, bench.rounds, env=env)
            return driver.recv(FanIn)
        finally:
            bench.supervisor.kill_all()


def ray_environment(home: str) -> dict[str, str]:
    """Variables that keep Ray to this host, with an empty folder as its home."""
    # Unless it finds this file, Ray asks the clouds' metadata services where it runs, even with statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": home,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_BACKEND_LOG_LEVEL": "error",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on any system
    }


class _RaySender:
    """NumPy arrays, which Ray serialises several times faster than tensors."""

    def run(self, queue: Any, sender: int, numbers: range, at: float) -> None:
        items = [_item(sender, number) for number in numbers]
        sleep_until(at)
        for item, number in zip(items, numbers, strict=True):
            queue.put_nowait((item, [sender, number]))


def _drive_ray(parent: Parent, folder: str, rounds: int) -> FanIn:
    def items() -> Iterator[tuple[Arrays, list[int]]]:
        while True:  # whatever waits, in one call
            yield from queue.get_nowait_batch(count) if (count := queue.qsize()) else [queue.get()]

    if problem := _isolate():
        return FanIn(
            "ray_queue",
            absent=f"Ray's ports are open to all, and it cannot have a network of its own: {problem}",
        )
    ray = importlib.import_module("ray")
    options = {
        "include_dashboard": False,
        "log_to_driver": False,
        "logging_level": "ERROR",
        "_temp_dir": folder,
    }
    with ray.init("local", num_gpus=0, resources={"TPU": 0}, object_store_memory=256 << 20, **options):
        queue, rates = importlib.import_module("ray.util.queue").Queue(), []
        senders = [ray.remote(num_cpus=0)(_RaySender).remote() for _ in range(SENDERS)]
        for numbers in _rounds("ray_queue", rounds):
            at = time.monotonic() + _NOTICE
            calls = [actor.run.remote(queue, sender, numbers, at) for sender, actor in enumerate(senders)]
            rates.append(SENDERS * len(numbers) / (_consume(items(), numbers) - at))
            ray.get(calls)
    return FanIn("ray_queue", rates[1:])


def _isolate() -> str | None:
    """Move this process to a network with only loopback. Returns why it cannot be done."""
    unshare, uid, gid = ctypes.CDLL(None, use_errno=True).unshare, os.geteuid(), os.getegid()
    try:
        if unshare(_CLONE_NEWNET):
            if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
                return os.strerror(ctypes.get_errno())
            for name, text in [
                ("setgroups", "deny"),
                ("uid_map", f"{uid} {uid} 1"),
                ("gid_map", f"{gid} {gid} 1"),
            ]:
                Path("/proc/self", name).write_text(text)
        with socket.socket() as sock:
            fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        return str(error)
    return None


METHODS = {"inbox": inbox, "ray_queue": ray_queue}
