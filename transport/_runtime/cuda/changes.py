"""The elements in which two buffers on one GPU differ, in one pass of a CuPy kernel."""

import functools
import logging
from importlib import resources
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import BackendUnavailable
from . import driver, streams
from .libraries import load

log = logging.getLogger("transport")
THREADS = 256
SPAN = 16  # bytes for each thread


def source() -> str:
    constants = f"#define THREADS {THREADS}\n#define SPAN {SPAN}\n"
    return constants + resources.files(__package__).joinpath("changes.cu").read_text()


def find(
    old: torch.Tensor, new: torch.Tensor, itemsize: int, limit: int, index: int
) -> NDArray[np.int64] | None:
    """Sorted positions of elements in two flat, non-empty byte tensors. None if there are over `limit`."""
    if compiled := kernel(old.device, index):
        return _launch(compiled, old, new, itemsize, limit, index)
    with streams.side(index):
        differs = (old != new).view(-1, itemsize).any(dim=1)
        return None if int(differs.sum()) > limit else differs.nonzero().view(-1).cpu().numpy()


def _launch(
    compiled: Any, old: torch.Tensor, new: torch.Tensor, itemsize: int, limit: int, index: int
) -> NDArray[np.int64] | None:
    with streams.side(index) as stream:
        found = torch.empty(1 + limit, dtype=torch.int64, device=old.device)
        found[:1].zero_()
        arguments = old.data_ptr(), new.data_ptr(), len(old), itemsize, found.data_ptr(), limit
        with driver.on(index), load("cupy").cuda.Stream.from_external(stream):
            compiled((-(-len(old) // (THREADS * SPAN)),), (THREADS,), tuple(map(np.uint64, arguments)))
        stream.synchronize()
        count = int(found[0])
        return None if count > limit else found[1 : 1 + count].sort().values.cpu().numpy()


@functools.cache
def kernel(device: torch.device, index: int) -> Any | None:
    """The kernel, once it has compiled for this GPU and found the changes in a sample. Otherwise None."""
    try:
        compiled = load("cupy").RawKernel(source(), "find_changes")
        sample = torch.zeros(3 * THREADS * SPAN + 6, dtype=torch.uint8, device="cpu")
        places = [0, 3, 15, THREADS * SPAN, len(sample) - 1]
        with streams.side(index):
            old = sample.to(device, copy=True)
            sample[places] = 1
            new = sample.to(device, copy=True)
        found = _launch(compiled, old, new, 2, len(places), index)
        if found is None or found.tolist() != [place // 2 for place in places]:
            raise RuntimeError("it scanned a sample wrongly")
    except Exception as error:
        level = logging.INFO if isinstance(error, BackendUnavailable) else logging.WARNING
        log.log(level, "scans on GPU %d go through torch, without the one-pass kernel: %s", index, error)
        return None
    return compiled
