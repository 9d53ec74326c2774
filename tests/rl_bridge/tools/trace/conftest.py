import pytest

from tests.rl_bridge.tools.trace.rig import Job


@pytest.fixture
def job(url, spawn, tmp_path):
    return Job(url, spawn, tmp_path / "traces")
