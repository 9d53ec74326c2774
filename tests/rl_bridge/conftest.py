import pytest

from rl_bridge import blocking
from tests.rl_bridge.actors import Cluster


@pytest.fixture
def url():
    with blocking.Coordinator() as coordinator:
        yield coordinator.url


@pytest.fixture
def cluster(url, spawn):
    return Cluster(url, spawn)
