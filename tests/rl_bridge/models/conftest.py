import pytest

from rl_bridge import blocking


@pytest.fixture
def url():
    with blocking.Coordinator() as coordinator:
        yield coordinator.url
