"""Every call into CUDA, CuPy and NCCL. Optional libraries are imported on first use.

GPUs are named by their index in this process. Worker threads have no GPU of their own, so each call
selects its GPU first: a call that does not would make a context on GPU 0.
"""

from .pieces import Pair

__all__ = ["Pair", "changes", "driver", "ipc", "nccl", "pieces", "streams"]
