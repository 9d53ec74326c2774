import asyncio

import pytest
import ray
import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineManager, CheckpointEngineRegistry
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

from tests import ROOT

from .verl_workers import Replica, RolloutWorker, Trainer, model_at

CONFIG = CheckpointEngineConfig(backend="rl_bridge", update_weights_bucket_megabytes=1)
ROLLOUT = RolloutConfig(name="vllm", tensor_model_parallel_size=1, checkpoint_engine=CONFIG)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    # Without this file Ray probes for cloud services, even with its usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    ray.init(num_cpus=5, runtime_env={"env_vars": {"PYTHONPATH": str(ROOT)}}, **options)
    yield
    ray.shutdown()


def workers(kind, count, config):
    pool = RayResourcePool([count], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(kind), config), use_gpu=False)


def replica():
    made = Replica(0, ROLLOUT, None)
    made.group = workers(RolloutWorker, 1, ROLLOUT)
    asyncio.run(made.init_hybrid(made.group))
    return made


def assert_holds(replica, step):
    (got,), expected = replica.group.weights(), model_at(step).state_dict()
    assert list(got) == list(expected)
    assert all(torch.equal(got[name], expected[name]) for name in expected)


def test_three_versions_reach_two_replicas_and_one_that_dies_is_replaced(cluster):
    trainer, first, second = workers(Trainer, 2, CONFIG), replica(), replica()
    manager = CheckpointEngineManager(CONFIG, trainer, [first, second])

    def update(step):
        trainer.train_to(step)
        manager.update_weights(global_steps=step)
        for live in manager.replicas:
            assert_holds(live, step)

    update(1)
    first.group.die_after(3)
    with pytest.raises(ray.exceptions.RayActorError):
        update(2)
    assert_holds(second, 2)  # the death in mid-stream did not stop it
    manager.remove_replicas([first])
    manager.add_replicas([replica()])
    update(2)
    update(3)


def test_a_missing_hook_is_named_with_the_version(monkeypatch):
    monkeypatch.delattr(CheckpointEngine, "finalize")
    with pytest.raises(ImportError, match=r"CheckpointEngine\.finalize.*verl \d+\.\d+"):
        CheckpointEngineRegistry.new("rl_bridge", bucket_size=1 << 20)
