"""A worker for versions and features of vLLM whose kernels cannot run on a CPU.

The API server, engine core, scheduler, executor, loaders and model classes are vLLM's own. The model runner is a
stand-in that runs no forward pass.
"""

import vllm.v1.worker.cpu.shm  # isort: skip  # makes torch's accelerator calls do nothing

import torch
import vllm.model_executor.kernels.linear
import vllm.model_executor.layers.utils
import vllm.model_executor.layers.vocab_parallel_embedding
from vllm.model_executor.model_loader import get_model
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.worker_base import CompilationTimes

from .vllm_probes import Probes


def _nothing(*args, **kwargs):
    pass


def _pack(weight, *isa):
    """Like the real packing it reorders the weight, so a reload that skips it or repeats it shows."""
    return weight.view(torch.uint8).flip(0).view(weight.dtype)


CpuPlatform.check_and_update_config = _nothing  # it wants triton-cpu
# This repacks weights for CPU kernels that the wheel lacks, and frees the originals.
vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm = _nothing
vllm.model_executor.layers.vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = _nothing
if kernel := getattr(vllm.model_executor.kernels.linear, "CPUFp8BlockLinearKernel", None):
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    kernel.is_supported = classmethod(lambda *_: (True, None))
    torch.ops._C.convert_weight_packed = cpu_moe.cpu_prepack_moe_weight = _pack


class Runner:
    intermediate_tensors = pp_handler = None
    get_draft_model = on_target_weights_replaced = reset_mm_cache = reset_encoder_cache = shutdown = _nothing

    def __init__(self, config):
        self.config = config

    def load_model(self, **options):
        self.model = get_model(vllm_config=self.config)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return attn_utils.get_kv_cache_layer_configs(self.config)

    def get_kv_cache_spec(self):
        return attn_utils.get_kv_cache_spec(self.config)


class Worker(Probes, gpu_worker.Worker):
    _validate_triton = initialize_from_config = synchronize_device = _nothing
    next_kv_transfer_poll_time = notify_kv_cache_ready = get_kv_connector_handshake_metadata = _nothing

    def init_device(self):
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.model_runner = Runner(self.vllm_config)

    def determine_available_memory(self):
        return 4 << 20

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)
