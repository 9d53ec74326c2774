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


def serve(arguments):
    import torch

    torch.get_device_module = lambda device=None: torch.cpu  # the CUDA wheel's default is cuda
    # Only for speed: SGLang spawns its schedulers, and each would import it afresh.
    choose = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda method, force=False: choose("fork", force=True)
    flags = f"""--host 127.0.0.1 --device cpu --attention-backend torch_native --max-total-tokens 2048
        --context-length 256 --sleep-on-idle --admin-api-key {KEY} --skip-server-warmup --log-level-http warning"""
    sys.argv = ["sglang", "--model-path", arguments[0], *flags.split(), *arguments[1:]]
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    serve(sys.argv[1:])
