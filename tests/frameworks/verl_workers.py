"""verl's own workers and replicas, around stand-ins for its training engine and inference server, which need GPUs."""

import os
import signal
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from verl.checkpoint_engine import CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout import RolloutReplica


def model_at(step):
    """Its embedding is larger than a bucket."""
    torch.manual_seed(step)
    sizes = {"hidden_size": 96, "intermediate_size": 200, "num_attention_heads": 4, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=3001, **sizes))


class Trainer(ActorRolloutRefWorker):
    def __init__(self, config):
        Worker.__init__(self)
        dist.init_process_group("gloo")
        self.actor = SimpleNamespace(engine=self)
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend, is_master=self.rank == 0, bucket_size=config.update_weights_bucket_megabytes << 20
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train_to(self, step):
        self.model = fully_shard(model_at(step), mesh=init_device_mesh("cpu", (self.world_size,)))

    def get_per_tensor_param(self):
        return ((name, shard.full_tensor()) for name, shard in self.model.state_dict().items()), None


class Server:
    die_after = None

    async def update_weights(self, weights, **_):
        self.weights = {}
        async for name, tensor in weights:
            self.weights[name] = tensor.clone()
            if len(self.weights) == self.die_after:
                os.kill(os.getpid(), signal.SIGKILL)


class RolloutWorker(CheckpointEngineWorker):
    def __init__(self, config):
        super().__init__(config, None, Server())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def weights(self):
        return self.server_adapter.weights

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def die_after(self, tensors):
        self.server_adapter.die_after = tensors


class Replica(RolloutReplica):
    async def launch_servers(self):
        pass
