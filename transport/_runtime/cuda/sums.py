"""The parallel checksum of words on a GPU, in one launch. Only its eight bytes reach the host."""

import torch

from . import streams
from .kernels import THREADS, Kernel

KERNEL = Kernel("sums.cu", "mixed_sum")
_WORDS_PER_BLOCK = 32 * THREADS


def mixed_sum(words: torch.Tensor, first: int, index: int) -> int:
    """Of a contiguous int64 tensor that is not empty, whose first word has the place `first`."""
    with streams.side(index) as stream:
        total = words.new_zeros(1)
        blocks = -(-len(words) // _WORDS_PER_BLOCK)
        KERNEL.launch(index, stream, blocks, words.data_ptr(), len(words), first, total.data_ptr())
        stream.synchronize()
        return int(total) % (1 << 64)
