"""What the fork server does once, so that no child has to."""

import gc
import importlib
import os

_EVERYWHERE = [
    "anyio._backends._asyncio",
    "encodings.idna",
    "multiprocessing.popen_forkserver",
    "numpy.ma",
    "pytest",
    "resilience.ntp",
    "rl_bridge.blocking",
    "tests.procs",
    "torch.distributed.tensor",
]
# The tests on a GPU need no transformers, whose import can start CUDA, and no stand-ins.
_WITHOUT_A_GPU = [
    "cuda.bindings.driver",
    "httpcore",
    "httpx",
    "hypothesis.strategies",
    "nccl.core",
    "rl_bridge._tools.cli",
    "rl_bridge.models",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "typer.testing",
]

gc.disable()
for name in _EVERYWHERE:
    importlib.import_module(name)
importlib.import_module("transport._link.registry").ranked()  # imports every backend, as `auto` does
if not os.environ.get("TESTS_ON_GPU"):
    for name in _WITHOUT_A_GPU:
        importlib.import_module(name)
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
importlib.import_module("torch").default_generator.manual_seed(20_000_003)  # no test's own seed
# A full collection would copy every page that a child shares, and stop its heartbeats for most of a short lease.
gc.freeze()
gc.enable()
