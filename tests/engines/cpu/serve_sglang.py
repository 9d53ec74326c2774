"""SGLang's server on a CPU, without its kernel packages: `python -m tests.engines.cpu.serve_sglang MODEL [FLAGS]`."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

KEY = "test-key"
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    SGLANG_ADMIN_API_KEY=KEY,
    SGLANG_CPU_OMP_THREADS_BIND="0-1|0-1|0-1|0-1",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_NCCL_SO_PATH="/nonexistent",
    SGLANG_USE_CPU_ENGINE="1",
    TORCHDYNAMO_DISABLE="1",  # it would take the device module below for a GPU's
)
sys.path.insert(0, str(Path(__file__).with_name("sglang_stubs")))


def _with_derived(state):
    """SGLang's checksums leave out what latent attention derives from its weights."""

    def extended(checker):
        yield from state(checker)
        for path, layer in checker._get_model().named_modules():
            yield from ((f"{path}.{n}", getattr(layer, n)) for n in ("w_kc", "w_vc") if hasattr(layer, n))

    return extended


def serve(arguments):
    import torch

    torch.get_device_module = lambda device=None: torch.cpu  # the CUDA wheel's default is cuda
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.model_executor.weight_checker import WeightChecker
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    fp8._is_cpu = False  # so it prepares weights as for a GPU: its way for a CPU needs AMX kernels
    # A draft's kernels are missing, so it is loaded but cannot decode.
    MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None
    DraftBackendFactory.create_decode_backend = DraftBackendFactory.create_draft_extend_backend = lambda _: (
        None
    )
    WeightChecker._model_state = _with_derived(WeightChecker._model_state)
    # Only for speed: SGLang spawns its schedulers, and each would import it afresh.
    choose = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda method, force=False: choose("fork", force=True)
    # A fork makes torch build its thread pool again, and a loader's threads would race to do so.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(torch.get_num_threads()))
    flags = f"""--host 127.0.0.1 --device cpu --attention-backend torch_native --max-total-tokens 2048
        --context-length 256 --sleep-on-idle --admin-api-key {KEY} --skip-server-warmup --log-level-http warning"""
    sys.argv = ["sglang", "--model-path", arguments[0], *flags.split(), *arguments[1:]]
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    serve(sys.argv[1:])
