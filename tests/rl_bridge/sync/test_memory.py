"""Weights that are no longer needed are freed at once, without the garbage collector."""

import contextlib
import gc
import weakref

import pytest

from resilience import Dropped
from rl_bridge.blocking import Job, Publisher, Subscriber
from tests.procs import until
from tests.rl_bridge.actors import blank, full


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def watch(tensor):
    """Returns a function that says whether the tensor's memory is gone."""
    storage = weakref.ref(tensor.untyped_storage())
    return lambda: storage() is None


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_an_elastic_group_frees_the_weights_of_its_old_layout(url, backend):
    with Publisher(url, backend=backend) as publisher, contextlib.ExitStack() as stack:
        survivor, other = (
            stack.enter_context(
                Subscriber(url, lambda v: blank(v.rank, v.world_size), group="g", rank=rank, world_size=2)
            )
            for rank in range(2)
        )
        for version in 1, 2, 3:  # every snapshot buffer gets mapped
            publisher.publish(full(version), version=version)
            assert [survivor.sync(timeout=10), other.sync(timeout=10)] == [version] * 2
        freed = watch(survivor.weights["rows"].tensor)
        other.__exit__(KeyError, KeyError(), None)
        while survivor.world_size != 1:
            survivor.sync(timeout=10)
        until(freed)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("elastic", [False, True])
def test_neither_side_keeps_the_callers_weights(url, backend, elastic):
    with Publisher(url, backend=backend) as publisher:
        with Subscriber(url, (lambda view: blank()) if elastic else blank()) as subscriber:
            source = full(1)
            freed = watch(source["rows"])
            publisher.publish(source, version=1)
            del source
            until(freed)
            subscriber.sync(timeout=10)
        freed = watch(subscriber.weights["rows"].tensor)
        del subscriber
        until(freed)


def test_a_dropped_subscriber_frees_its_weights_for_the_one_that_joins_again(url):
    def serve():
        with contextlib.suppress(Dropped), Subscriber(url, lambda view: blank(), group="g") as subscriber:
            subscriber.sync(timeout=10)
            freed = watch(subscriber.weights["rows"].tensor)
            job.exclude("g")
            subscriber.sync(timeout=10)
        return freed

    with Publisher(url) as publisher, Job(url) as job:
        publisher.publish(full(1), version=1)
        until(serve())


def test_a_closed_publisher_lets_go_of_weights_that_it_served_in_place(url):
    weights = full(1)
    gone = watch(next(iter(weights.values())))
    with Publisher(url, snapshot=False) as publisher:
        publisher.publish(weights, version=1)
    del weights
    assert gone()
