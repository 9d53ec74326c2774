"""These need an engine, so only `make test-engines` collects them. Each environment runs those of its engine."""

import multiprocessing

import pytest

from tests.engines.rig import ENGINE, GENERATES, Server, Trainer

multiprocessing.set_forkserver_preload([f"tests.engines.cpu.preload_{ENGINE}", "rl_bridge.blocking"])
collect_ignore = [f"test_{other}.py" for other in ("vllm", "sglang") if other != ENGINE]
collect_ignore += [] if GENERATES else ["test_generating.py", "test_serving.py"]


@pytest.fixture
def serve():
    servers = []

    def start(*args, **options):
        servers.append(Server(*args, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def train(spawn, url, tmp_path):
    return lambda *args, **options: Trainer(spawn, url, tmp_path, *args, **options)
