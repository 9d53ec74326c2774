"""Strict stand-ins for a GPU. They test the logic above CUDA and NCCL, and say nothing of real hardware.

After `install`, this process takes host memory for GPU memory. Any breach of a rule ends it with BREACH.
"""

import os
import sys
import traceback

BREACH = 86


def require(condition, rule):
    """An exception would not do: the product may catch it, and ctypes swallows it."""
    if not condition:
        print(f"breach in process {os.getpid()}: {rule}", file=sys.stderr)
        traceback.print_stack()
        sys.stderr.flush()
        os._exit(BREACH)


def install():
    from . import cuda, nccl

    cuda.install()
    nccl.install()
