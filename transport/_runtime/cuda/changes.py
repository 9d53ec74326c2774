"""The elements in which two buffers on one GPU differ, in one pass of a kernel."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray

from . import streams
from .kernels import THREADS, Kernel, checked

SPAN = 16  # bytes for each thread
KERNEL = Kernel("changes.cu", "find_changes", SPAN=SPAN)


def find(
    old: torch.Tensor, new: torch.Tensor, itemsize: int, limit: int, index: int
) -> NDArray[np.int64] | None:
    """Sorted positions of elements in two flat, non-empty byte tensors. None if there are over `limit`."""
    if works(old.device, index):
        return _launch(old, new, itemsize, limit, index)
    with streams.side(index):
        differs = (old != new).view(-1, itemsize).any(dim=1)
        return None if int(differs.sum()) > limit else differs.nonzero().view(-1).cpu().numpy()


def _launch(
    old: torch.Tensor, new: torch.Tensor, itemsize: int, limit: int, index: int
) -> NDArray[np.int64] | None:
    with streams.side(index) as stream:
        found = torch.empty(1 + limit, dtype=torch.int64, device=old.device)
        found[:1].zero_()
        arguments = old.data_ptr(), new.data_ptr(), len(old), itemsize, found.data_ptr(), limit
        KERNEL.launch(index, stream, -(-len(old) // (THREADS * SPAN)), *arguments)
        stream.synchronize()
        count = int(found[0])
        return None if count > limit else found[1 : 1 + count].sort().values.cpu().numpy()


@functools.cache
def works(device: torch.device, index: int) -> bool:
    """Whether the kernel compiles for this GPU and finds the changes in a sample."""

    def trial() -> bool:
        sample = torch.zeros(3 * THREADS * SPAN + 6, dtype=torch.uint8, device="cpu")
        places = [0, 3, 15, THREADS * SPAN, len(sample) - 1]
        with streams.side(index):
            old = sample.to(device, copy=True)
            sample[places] = 1
            new = sample.to(device, copy=True)
        found = _launch(old, new, 2, len(places), index)
        return found is not None and found.tolist() == [place // 2 for place in places]

    return checked("scans", index, trial)
