"""The `torch.distributed` store that an elastic group is given."""

import contextlib
import datetime
import queue
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

from rl_bridge.blocking import Subscriber
from transport import PeerLost
from transport._runtime import inject


@pytest.fixture
def stores(url):
    """Of the two ranks of a group."""
    made = queue.Queue()

    def weights(view):
        made.put(view.store)
        return {"w": torch.zeros(1)}

    with ExitStack() as stack:
        for rank in range(2):
            stack.enter_context(Subscriber(url, weights, group="g", rank=rank, world_size=2, linger=0))
        yield made.get(timeout=10), made.get(timeout=10)


def operations(seed, count):
    draw = random.Random(seed)
    for _ in range(count):
        key, counter = draw.choice(["a", "b/c", "receipt"]), draw.choice(["n", "m"])
        value, other = draw.choices(["", "x", "y"], k=2)
        yield draw.choice(
            [
                ("set", key, value),
                ("add", counter, draw.randint(-3, 3)),
                ("compare_set", key, value, other),
                ("delete_key", draw.choice([key, counter])),
                ("check", [key, counter]),
                ("num_keys",),
            ]
        )


@pytest.mark.parametrize("lost_at", [None, "store.committing", "store.committed"])
def test_it_answers_as_torchs_own_store_does(stores, lost_at):
    calls = []

    def cut_every_other():
        calls.append(None)
        if len(calls) % 2:
            raise PeerLost("the connection was cut")

    # Through a prefix store, the calls come from C++, as those of a process group do.
    ours, theirs = (dist.PrefixStore("p", store) for store in (stores[0], dist.HashStore()))
    steps = [("add", "n", 1), ("compare_set", "a", "", "x"), ("delete_key", "a"), ("delete_key", "a")]
    with inject(lost_at, cut_every_other) if lost_at else contextlib.nullcontext():
        for name, *args in [*steps, *operations(0, 12 if lost_at else 300)]:
            assert getattr(ours, name)(*args) == getattr(theirs, name)(*args), (name, args)
            if name in ("set", "add"):
                assert ours.get(args[0]) == theirs.get(args[0])
    assert not lost_at or len(calls) > len(steps)


def test_racing_ranks_and_threads_each_get_their_own_count(stores):
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda at: stores[at % 2].add("n", 1), range(40))
    assert sorted(counts) == list(range(1, 41))


def test_a_wait_ends_with_another_ranks_write_or_names_the_key(stores):
    with pytest.raises(TimeoutError, match="lacks \\['late'\\]"):
        stores[0].wait(["late"], datetime.timedelta(seconds=0.02))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(stores[0].get, "late")
        stores[1].set("late", b"\0\xff")
        assert waiting.result(10) == b"\0\xff"


def test_a_key_that_goes_during_a_get_never_reads_as_empty(stores):
    """A view's keys go when it ends, and Gloo takes an empty value for an address and crashes."""
    stores[0].set("address", b"there")
    with inject("meeting.key_found", lambda: stores[0].delete_key("address")):
        assert stores[0].get("address") == b"there"
    assert not stores[0].check(["address"])
