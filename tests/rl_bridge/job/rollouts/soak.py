"""Outboxes that are killed, frozen and cut off at random while an inbox checks every item.

python -m tests.rl_bridge.job.rollouts.soak [ITEMS] [SEED]
"""

import collections
import contextlib
import itertools
import random
import socket
import sys
import threading
import time

import psutil
import torch

from rl_bridge import blocking
from tests.procs import Child

LEASE = 0.5
_PATTERN = torch.arange(3 << 20, dtype=torch.int16)


def tensors(serial, number):
    """Shapes and values that no neighbouring item has. Now and then one is too large for the lane."""
    start, length = (
        (serial * 7919 + number) % 30_000,
        2_500_000 if number % 997 == 500 else 2000 + number % 90,
    )
    return {"tokens": _PATTERN[start : start + length], "id": torch.tensor([serial, number])}


def _cut(rng):
    """Break one of this process's connections: to the store, or a channel's control, lane or data stream."""
    with contextlib.suppress(OSError, IndexError):
        fd = rng.choice(psutil.Process().net_connections("tcp")).fd
        with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as sock:
            sock.shutdown(socket.SHUT_RDWR)


def _send(parent, url, serial):
    def obey():
        while parent.recv() == "cut":
            _cut(rng)

    rng, backend = random.Random(serial), ["shm", "tcp"][serial % 2]
    (orders := threading.Thread(target=obey, daemon=True)).start()
    with blocking.Outbox(url, "soak", group=f"g{serial}", backend=backend, lease=LEASE, linger=120) as outbox:
        for number in itertools.count():
            if not orders.is_alive():
                break
            outbox.put(tensors(serial, number), version=number // 100, meta=[serial, number])
    return number, outbox.statistics().resent


def soak(items, seed, *, senders=4, every=1000):
    """Raises unless each sender's items came in order, once and whole, and every survivor's came in full."""
    rng, serials = random.Random(seed), itertools.count()
    live, frozen, got, tally = {}, {}, collections.Counter(), collections.Counter()
    faults = itertools.cycle(rng.sample(["kill", "freeze", "cut", "cut", "cut"], 5))

    def start():
        serial = next(serials)
        live[serial] = Child(_send, coordinator.url, serial)

    def strike(fault, serial):
        tally[fault] += 1
        if fault == "kill":
            live.pop(serial).kill()
            frozen.pop(serial, None)
            start()
        elif fault == "freeze":
            live[serial].freeze()
            frozen[serial] = time.monotonic() + rng.uniform(0, 3 * LEASE)
        else:
            live[serial].send("cut")

    def take():
        for serial in [serial for serial, until in frozen.items() if until < time.monotonic()]:
            live[serial].thaw()
            del frozen[serial]
        try:
            item = inbox.get(timeout=0.1)
        except TimeoutError:
            assert time.monotonic() < deadline, f"stuck with {got}, {inbox.statistics()}"
            return False
        serial, number = item.meta
        assert (number, item.sequence) == (got[serial], got[serial]), (serial, number, got[serial])
        assert (item.group, item.version) == (f"g{serial}", number // 100)
        expected = tensors(serial, number)
        assert item.tensors.keys() == expected.keys()
        assert all(torch.equal(item.tensors[name], tensor) for name, tensor in expected.items())
        got[serial] += 1
        return True

    deadline = time.monotonic() + 120 + items / 200
    with (
        blocking.Coordinator() as coordinator,
        blocking.Inbox(coordinator.url, "soak", max_bytes=8 << 20, lease=LEASE) as inbox,
    ):
        try:
            for _ in range(senders):
                start()
            while got.total() < items:
                if take() and got.total() % every == 0:
                    strike(next(faults), rng.choice([serial for serial in live if got[serial]] or list(live)))
            for child in live.values():
                child.send("stop")
            while take() or any(child.join(0) is None for child in live.values()):
                pass
            while take():
                pass
            for serial, child in live.items():
                count, resent = child.recv()
                assert got[serial] == count, f"sender {serial} put {count} items, and {got[serial]} came"
                tally["resent"] += resent
        finally:
            for child in live.values():
                child.kill()
    return {"items": got.total(), **tally}


if __name__ == "__main__":
    from tests.rl_bridge.job.rollouts import soak as module  # children cannot import __main__'s functions

    torch.set_num_threads(1)
    arguments = [int(argument) for argument in sys.argv[1:]]
    print(module.soak(*arguments, *[100_000, 0][len(arguments) :]))
