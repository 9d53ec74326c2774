"""What the fork server imports once for all the servers."""

from . import serve_vllm  # isort: skip  # noqa: F401  # sets the environment

import vllm.v1.worker.cpu.shm  # isort: skip  # makes torch's accelerator calls do nothing

import vllm.entrypoints.cli.main
import vllm.entrypoints.cli.serve
import vllm.model_executor.models.transformers
import vllm.v1.executor.multiproc_executor
import vllm.v1.worker.gpu_worker  # noqa: F401
