"""A version number is not the weights: engines sleep, offload and reload, and callers lose what they staged."""

import ctypes
import gc
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rl_bridge import GroupChanged
from rl_bridge.blocking import Publisher, Subscriber
from tests.procs import until
from transport._runtime import inject


def model(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"big": (700, 300), "experts": (3, 200, 200), "norm": (5,), "scalar": ()}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def same(weights, seed):
    return all(torch.equal(weights[name], tensor) for name, tensor in model(seed).items())


def reallocate(weights):
    for tensor in weights.values():
        storage, nbytes = tensor.untyped_storage(), tensor.nbytes
        storage.resize_(0), storage.resize_(nbytes)
        tensor.zero_()


LOSSES = {
    "reallocated": reallocate,
    "replaced": lambda weights: weights.update(model(9)),
    "one small tensor": lambda weights: weights["norm"].data.add_(1),
    "one expert": lambda weights: weights["experts"][1].zero_(),
    "the last rows": lambda weights: weights["big"][600:].zero_(),
}


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_discarded_weights_are_filled_again_without_being_told(url, backend):
    weights, applied = model(0), []
    with (
        Subscriber(url, weights, backend=backend, on_apply=applied.append) as subscriber,
        Publisher(url) as publisher,
    ):
        publisher.publish(model(1), 1)
        subscriber.sync(timeout=10)
        for name, lose in LOSSES.items():
            lose(weights)
            assert subscriber.sync(min_version=1, timeout=10) == 1
            assert same(weights, 1), name
        assert subscriber.sync(min_version=1, timeout=10) == 1
        assert applied == [1] * (1 + len(LOSSES))
        publisher.publish(model(2), 2)
        assert subscriber.sync(timeout=10) == 2
    assert same(weights, 2)


def test_poll_notices_weights_that_are_gone_and_not_a_buffer_that_moves(url):
    weights = model(0)
    with Subscriber(url, weights) as subscriber, Publisher(url) as publisher:
        publisher.publish(model(1), 1)
        subscriber.sync(timeout=10)
        weights["norm"].add_(1)
        assert (subscriber.poll(), subscriber.version) == (None, 1)
        reallocate(weights)
        assert until(subscriber.poll).apply() == 1
    assert same(weights, 1)


def test_what_on_apply_does_to_the_weights_is_not_taken_for_a_loss(url):
    weights = model(0)
    with Subscriber(url, weights, on_apply=lambda _: weights["big"].mul_(2)) as subscriber:
        with Publisher(url) as publisher:
            publisher.publish(model(1), 1)
            subscriber.sync(timeout=10)
        assert subscriber.sync(min_version=1, timeout=10) == 1
    assert torch.equal(weights["big"], model(1)["big"] * 2)


def test_nor_is_a_tensor_that_on_apply_replaces(url):
    weights = model(0)
    with Subscriber(url, weights, on_apply=lambda _: weights.update(big=weights["big"] * 2)) as subscriber:
        with Publisher(url) as publisher:
            publisher.publish(model(1), 1)
            subscriber.sync(timeout=10)
        assert subscriber.sync(min_version=1, timeout=10) == 1
    assert torch.equal(weights["big"], model(1)["big"] * 2)


def _sleeping_engine(parent, url):
    w = torch.frombuffer(mmap.mmap(-1, 1 << 16), dtype=torch.float32)

    def protect(access):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(w.data_ptr()), w.nbytes, access)

    def sleep_once(_):
        applied.append(None if applied else protect(0))

    applied = []
    with (
        Subscriber(url, {"w": w}, serve=False, on_apply=sleep_once) as subscriber,
        Publisher(url) as publisher,
    ):
        publisher.publish({"w": torch.ones_like(w)}, 1)
        assert subscriber.sync(timeout=10) == subscriber.sync(min_version=1, timeout=10) == 1
        protect(mmap.PROT_READ | mmap.PROT_WRITE)
        w.zero_()
        assert subscriber.sync(min_version=1, timeout=10) == subscriber.sync(min_version=1, timeout=10) == 1
        return len(applied), w.unique().tolist()


def test_weights_that_are_not_served_are_read_only_while_they_are_mapped(url, spawn):
    assert spawn(_sleeping_engine, url).recv() == (2, [1])


@pytest.mark.parametrize("side", ["generator", "trainer"])
def test_a_new_tensor_at_the_address_that_an_old_one_has_left_is_followed(url, side):
    """As when an engine frees a storage, and the allocator gives its memory to the reloaded weight."""
    memory = {role: np.ones(4, np.float32) for role in ("generator", "trainer")}
    weights = {role: {"w": torch.from_numpy(array)} for role, array in memory.items()}
    with Subscriber(url, weights["generator"]) as subscriber, Publisher(url, snapshot=False) as publisher:
        for version in 1, 2:
            if version == 2:
                weights[side]["w"].share_memory_()  # which moves its storage
                weights[side]["w"] = torch.from_numpy(memory[side])
            weights["trainer"]["w"].fill_(version)
            publisher.publish(weights["trainer"], version)
            assert subscriber.sync(timeout=10) == version
            assert weights["generator"]["w"].tolist() == [version] * 4


@pytest.mark.parametrize("take", ["sync", "min_version", "poll"])
def test_invalidate_makes_the_next_call_write(url, take):
    weights = model(0)
    with Subscriber(url, weights) as subscriber, Publisher(url) as publisher:
        publisher.publish(model(1), 1)
        subscriber.sync(timeout=10)
        weights["big"][1, 0] = 7  # which a sample would miss
        subscriber.invalidate()
        assert (subscriber.version, subscriber.usable) == (None, False)
        if take == "poll":
            until(subscriber.poll).apply()
        else:
            subscriber.sync(1 if take == "min_version" else None, timeout=10)
        assert (subscriber.version, subscriber.usable) == (1, True)
        assert same(weights, 1)
        with pytest.raises(TimeoutError):
            subscriber.sync(timeout=0.1)


def test_an_invalidation_during_an_apply_outlasts_it(url):
    with Subscriber(url, model(0)) as subscriber, Publisher(url) as publisher:
        publisher.publish(model(1), 1)
        with inject("apply.written", subscriber.invalidate):
            subscriber.sync(timeout=10)
        assert subscriber.version is None
        assert subscriber.sync(timeout=10) == subscriber.version == 1


@pytest.mark.parametrize("told", [False, True])
def test_a_group_stays_in_step_when_one_rank_loses_its_weights(url, told):
    weights = model(0), model(0)
    with (
        Subscriber(url, weights[0], group="g", rank=0, world_size=2) as first,
        Subscriber(url, weights[1], group="g", rank=1, world_size=2) as second,
        Publisher(url) as publisher,
        ThreadPoolExecutor() as pool,
    ):

        def both():
            return list(pool.map(lambda rank: rank.sync(timeout=10), (first, second)))

        publisher.publish(model(1), 1)
        assert both() == [1, 1]
        assert first.sync(min_version=1, timeout=10) == 1
        reallocate(weights[1])
        if told:
            second.invalidate()
            until(lambda: not first.usable)
        assert second.sync(min_version=1, timeout=10) == 1
        assert same(weights[1], 1)
        until(lambda: first.usable and second.usable)
        publisher.publish(model(2), 2)
        assert both() == [2, 2]
        second.invalidate()
        assert both() == [2, 2]
    assert all(same(own, 2) for own in weights)


def test_weights_that_nobody_can_fill_again_are_never_called_a_version(url):
    weights = model(0)
    with Subscriber(url, weights) as subscriber:
        with Publisher(url) as publisher:
            publisher.publish(model(1), 1)
            subscriber.sync(timeout=10)
            publisher.finish()
        staged = subscriber.fetch(min_version=1, timeout=10)
        reallocate(weights)
        with pytest.raises(GroupChanged, match="discarded"):
            staged.apply()
        assert subscriber.version is None
        with pytest.raises(RuntimeError, match="discarded, the run has finished"):
            subscriber.sync(timeout=10)


def test_ctrl_c_as_poll_returns_loses_nothing(url):
    def interrupt(staged):
        if staged:
            raise KeyboardInterrupt

    weights = model(0)
    with Subscriber(url, weights) as subscriber, Publisher(url) as publisher:
        publisher.publish(model(1), 1)
        with inject("poll.returning", interrupt), pytest.raises(KeyboardInterrupt) as caught:
            until(subscriber.poll)
        assert any(entry.locals.get("staged") for entry in caught.traceback)  # so it is not garbage
        assert subscriber.poll().apply() == 1
    assert same(weights, 1)


def test_ctrl_c_at_the_first_call_after_a_poll_has_its_version_loses_nothing(url):
    def interrupt(frame, event, argument):
        if event == "call":  # where Python runs a signal's handler
            raise KeyboardInterrupt

    weights, staged, kept = model(0), None, []
    with Subscriber(url, weights) as subscriber, Publisher(url) as publisher:
        publisher.publish(model(1), 1)
        with inject("poll.returning", lambda staged: staged and sys.setprofile(interrupt)):
            try:
                staged = until(subscriber.poll)
            except KeyboardInterrupt as error:
                kept.append(error)  # as a notebook does, with all that its frames hold
            finally:
                sys.setprofile(None)
        assert (staged or subscriber.poll()).apply() == 1
    assert same(weights, 1)


def test_a_staged_that_is_dropped_is_reported_and_offered_again(url, caplog):
    with Subscriber(url, model(0)) as subscriber, Publisher(url) as publisher:
        publisher.publish(model(1), 1)
        gc.disable()
        try:
            until(lambda: subscriber.poll() is not None)
            staged = subscriber.poll()
        finally:
            gc.enable()
        assert "version 1 was staged and never applied" in caplog.text
        assert subscriber.poll() is None
        assert staged.apply() == 1


def test_iterating_over_a_subscriber_ends_with_the_run(url):
    weights = model(0)
    with Subscriber(url, weights) as subscriber, ThreadPoolExecutor() as pool:
        versions = pool.submit(list, subscriber)
        with Publisher(url) as publisher:
            for version in 1, 2:
                publisher.publish(model(version), version).wait(10)
            publisher.finish()
        assert versions.result(10) == [1, 2]
    assert same(weights, 2)
