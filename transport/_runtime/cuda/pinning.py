"""Page-locked host memory, which a GPU reads and writes directly."""

import functools
import logging
import mmap
import weakref

import torch

from . import driver, streams

log = logging.getLogger("transport")
_reachable: "weakref.WeakValueDictionary[int, Pinned]" = weakref.WeakValueDictionary()


class Pinned:
    """Keeps the whole pages of a host tensor locked in place, for as long as it lives."""

    def __init__(self, tensor: torch.Tensor, index: int) -> None:
        # Locking holds the process's mmap lock, and with it any thread that allocates, heartbeats included.
        # Nearly all of that time would go to page faults, which hold up nobody when they are taken here.
        tensor[:: mmap.PAGESIZE].zero_()
        if driver.lock_pages(index, tensor.data_ptr(), tensor.nbytes):
            _reachable[tensor.data_ptr()] = self
        streams.on_collection(self, functools.partial(_unlock, tensor, index))


def pin(tensor: torch.Tensor, index: int) -> Pinned | None:
    """Lock new memory, whose contents are lost. None if that is refused."""
    try:
        return Pinned(tensor, index) if driver.available() else None
    except driver.CudaError as error:
        log.warning("cannot page-lock %d bytes (%s): copies are slower", tensor.nbytes, error)
        return None


def find(tensor: torch.Tensor) -> Pinned | None:
    """The lock through which a kernel can reach a view of host memory."""
    return _reachable.get(tensor.untyped_storage().data_ptr()) if tensor.is_cpu else None


def _unlock(tensor: torch.Tensor, index: int) -> None:
    driver.unlock_pages(index, tensor.data_ptr())
