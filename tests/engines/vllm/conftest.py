"""These need vLLM, so only `make test-vllm` collects them."""

import multiprocessing
import os

import pytest

from tests.engines.vllm.rig import Server, Trainer

# Before the fork server starts, which imports vLLM once for all the servers.
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_SERVER_DEV_MODE="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_WORKER_MULTIPROC_METHOD="fork",
)
multiprocessing.set_forkserver_preload(["rl_bridge.blocking", "tests.engines.vllm.without_gpu"])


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
