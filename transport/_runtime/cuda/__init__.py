"""Every call into CUDA, CuPy and NCCL. Optional libraries are imported on first use.

GPUs are named by their index in this process. The library's threads make every CUDA call within `streams.on`
or `streams.side`. Outside those, a call would make a context on GPU 0, wait behind the default stream, or
invalidate a graph that the application is capturing.
"""

from .pieces import Pair

__all__ = ["Pair", "changes", "driver", "ipc", "kernels", "nccl", "pieces", "pinning", "streams", "sums"]
