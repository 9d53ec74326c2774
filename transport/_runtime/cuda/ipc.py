"""GPU memory that other processes on this host can map."""

import functools
import threading
import weakref

import torch

from . import driver, streams

_BLOCK = 2 << 20  # smaller allocations share a block, and a handle would export their neighbours too
_exported: "weakref.WeakValueDictionary[bytes, Allocation]" = weakref.WeakValueDictionary()
_opening = threading.Lock()
# A mapping may be dropped at any moment, and must not close while another opens.
_in_driver = threading.Lock()
# By handle and GPU: the mapping, and an event that is set once it has been dropped and closed.
_mappings: "dict[tuple[bytes, int], tuple[weakref.ref[_Mapping], threading.Event]]" = {}


class Allocation:
    """Plain memory from the driver, freed after its last view.

    torch's own blocks will not do: a handle exports the whole segment around one, and expandable segments
    need a system call that containers refuse.
    """

    def __init__(self, nbytes: int, index: int) -> None:
        self.nbytes, self.index = nbytes, index
        size = nbytes + -nbytes % _BLOCK
        try:
            self._address = driver.allocate(index, size)
        except driver.CudaError as error:
            if error.status != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
            streams.release_cached_memory(index)
            try:
                self._address = driver.allocate(index, size)
            except driver.CudaError as again:
                raise torch.OutOfMemoryError(f"GPU {index} has no room for {nbytes:,} bytes") from again
        streams.on_collection(self, functools.partial(driver.free, index, self._address))

    def view(self) -> torch.Tensor:
        return streams.wrap(self._address, self.nbytes, self.index, self)

    @functools.cached_property
    def handle(self) -> bytes:
        """Made once, because each export leaks a little."""
        handle = driver.export(self.index, self._address)
        _exported[handle] = self
        return handle


class _Mapping:
    def __init__(self, handle: bytes, index: int, closed: threading.Event) -> None:
        with _in_driver:
            self.address = driver.open_export(index, handle)
        streams.on_collection(self, functools.partial(_close, index, self.address, closed))


def attach(handle: bytes, nbytes: int, index: int) -> torch.Tensor:
    """Map an allocation for use on this GPU, until the last view is dropped."""
    if own := _exported.get(handle):  # CUDA does not let a process open its own handle
        return own.view()
    with _opening:
        known = _mappings.get((handle, index))
        if (mapping := known[0]() if known else None) is None:
            # The exporter may have put this allocation where an old one was, and CUDA maps only one of them.
            for key, (old, closed) in list(_mappings.items()):
                if old() is None:
                    closed.wait()
                    del _mappings[key]
            mapping = _Mapping(handle, index, closed := threading.Event())
            _mappings[handle, index] = weakref.ref(mapping), closed
    return streams.wrap(mapping.address, nbytes, index, mapping)


def _close(index: int, address: int, closed: threading.Event) -> None:
    try:
        with _in_driver:
            driver.close_export(index, address)
    finally:
        closed.set()
