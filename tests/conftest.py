import gc
import os

import pytest
import torch
from hypothesis import settings

from rl_bridge.blocking import Coordinator
from tests.etcd import Etcd
from tests.procs import Child

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """A full collection of all that the tests import would stop this process's heartbeats for a short lease."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def url():
    with Coordinator() as coordinator:
        yield coordinator.url


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as etcd:
        yield etcd


@pytest.fixture(params=["embedded", "etcd"])
def store_url(request):
    """A new job on each kind of store."""
    if request.param == "etcd":
        yield request.getfixturevalue("etcd").url(os.urandom(4).hex())
    else:
        with Coordinator() as coordinator:
            yield coordinator.url


@pytest.fixture
def spawn():
    """Starts `Child` processes, and kills those that outlive the test."""
    children = []

    def start(function, *args, **options):
        children.append(Child(function, *args, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()
