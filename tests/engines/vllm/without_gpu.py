"""What it takes to run `vllm serve` from the CUDA wheel without a GPU.

The API server, engine core, scheduler, executor, loaders and model classes are vLLM's own, and so are the
worker's weight-update calls. The model runner is a stand-in: it runs no forward pass, and always samples token 1.
"""

import vllm.v1.worker.cpu.shm  # isort: skip  # makes torch's accelerator calls do nothing

import copy
import sys

import torch
import vllm.entrypoints.cli.main
import vllm.entrypoints.cli.serve
import vllm.model_executor.layers.utils
import vllm.model_executor.layers.vocab_parallel_embedding
import vllm.model_executor.models.registry
import vllm.model_executor.models.transformers
import vllm.v1.executor.multiproc_executor
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes


def _nothing(*args, **kwargs):
    pass


CpuPlatform.check_and_update_config = _nothing  # it wants triton-cpu
# This repacks weights for CPU kernels that the wheel lacks, and frees the originals.
vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm = _nothing
vllm.model_executor.layers.vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = _nothing
# Only for speed: it would import vLLM afresh to look at each model class.
vllm.model_executor.models.registry._run_in_subprocess = lambda function: function()


class Runner:
    intermediate_tensors = None
    get_draft_model = on_target_weights_replaced = reset_mm_cache = reset_encoder_cache = shutdown = _nothing

    def __init__(self, config):
        self.config = config

    def load_model(self, load_dummy_weights):
        self.model = get_model(vllm_config=self.config)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.config)


class KernelFreeWorker(Worker):
    _validate_triton = initialize_from_config = synchronize_device = _nothing
    next_kv_transfer_poll_time = notify_kv_cache_ready = get_kv_connector_handshake_metadata = _nothing

    def init_device(self):
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.model_runner = Runner(self.vllm_config)

    def determine_available_memory(self):
        return 4 << 20

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, scheduled):
        ids = list(scheduled.num_scheduled_tokens)
        return ModelRunnerOutput(req_ids=ids, sampled_token_ids=[[1] for _ in ids])

    def compare(self, checkpoint):
        """The live parameters against those of a model that vLLM's own loader builds from a checkpoint."""
        config = copy.copy(self.vllm_config)
        config.model_config, config.load_config = copy.copy(config.model_config), LoadConfig()
        config.model_config.model = checkpoint
        config.compilation_config = copy.copy(config.compilation_config)
        config.compilation_config.static_forward_context = {}
        with set_current_vllm_config(config):
            expected = dict(get_model(vllm_config=config).named_parameters())
        live = dict(self.model_runner.model.named_parameters())
        return {
            "count": len(expected),
            "different": [name for name in expected | live if not _same(live[name], expected[name])],
            "addresses": [parameter.data_ptr() for parameter in live.values()],
        }

    def unplanned(self):
        return [name for name, _ in self.weight_transfer_engine._destinations._unplanned]


def _same(a, b):
    return a.dtype == b.dtype and torch.equal(a, b)


def serve(arguments):
    sys.argv = ["vllm", "serve", *arguments, "--worker-cls", f"{__name__}.KernelFreeWorker"]
    vllm.entrypoints.cli.main.main()
