"""`vllm serve` on a CPU, from the CUDA wheel: `python -m tests.engines.cpu.serve_vllm MODEL [FLAGS]`.

A vLLM whose CPU worker cannot run without compiled kernels gets the stand-in runner of vllm_loader_only.py.
"""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",  # only for speed: some helpers are compiled even in eager mode
    TRITON_INTERPRET="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",  # or each worker wants a NUMA node
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_SERVER_DEV_MODE="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_WORKER_MULTIPROC_METHOD="fork",
)
GENERATES = (
    not Path(importlib.util.find_spec("vllm").origin)
    .with_name("v1")
    .joinpath("worker/gpu_model_runner.py")
    .exists()
)
if not GENERATES:  # it goes by its wheel's name, and not by VLLM_TARGET_DEVICE
    version = importlib.metadata.version
    importlib.metadata.version = lambda name: version(name) + "+cpu" * (name == "vllm")
OPTIONS = {
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "block_size": 32,
    "kv_cache_memory_bytes": 128 << 20,
}


def worker_class(generates=GENERATES):
    """Imports it too, so that the workers that are forked from here need not."""
    module = importlib.import_module(f"{__package__}.vllm_{'nokernels' if generates else 'loader_only'}")
    import vllm.model_executor.models.registry
    from vllm.platforms.cpu import CpuPlatform

    # Only for speed: each would import vLLM afresh in a new process.
    vllm.model_executor.models.registry._run_in_subprocess = lambda function: function()
    check = CpuPlatform.check_and_update_config

    def forking(config):
        check(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(forking)
    return f"{module.__name__}.Worker"


def serve(arguments, generates=GENERATES):
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in OPTIONS.items()]
    flags = [flag.replace("_", "-") for flag in flags]
    flags += ["--host=127.0.0.1", "--worker-cls", worker_class(generates), "-cc.custom_ops+=none"]
    if generates:
        flags += ["--kernel-config", '{"enable_jit_warmup": false}']
    else:
        flags += ["--no-async-scheduling", "--distributed-executor-backend=mp"]
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", arguments[0], *flags, *arguments[1:]]
    main()


if __name__ == "__main__":
    serve(sys.argv[1:])
