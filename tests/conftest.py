import gc
import os
import zlib
from multiprocessing import forkserver

import pytest
import torch
from hypothesis import HealthCheck, settings

from rl_bridge.blocking import Coordinator
from tests.etcd import Etcd
from tests.procs import Child

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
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


@pytest.fixture(autouse=True)
def seeded(request):
    """A test draws the same tensors in every run, whichever tests came before it."""
    torch.default_generator.manual_seed(zlib.crc32(request.node.nodeid.encode()))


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


@pytest.fixture(scope="session")
def fork_server():
    """All children have its environment, so it must not start under the variables that one test has set."""
    forkserver.ensure_running()


@pytest.fixture
def spawn(fork_server):
    """Starts `Child` processes, and kills those that outlive the test."""
    children = []

    def start(function, *args, **options):
        children.append(Child(function, *args, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()
