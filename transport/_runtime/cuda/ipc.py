"""GPU memory that other processes on this host can map, through CuPy."""

import functools
import weakref

import torch

from . import driver, streams
from .libraries import load

_BLOCK = 2 << 20  # smaller allocations share a block, and a handle would export their neighbours too
_OUT_OF_MEMORY = 2
_exported: "weakref.WeakValueDictionary[bytes, Allocation]" = weakref.WeakValueDictionary()


class Allocation:
    """Plain memory from cudaMalloc, freed after its last view.

    torch's own blocks will not do: a handle exports the whole segment around one, and expandable segments
    need a system call that containers refuse.
    """

    def __init__(self, nbytes: int, index: int) -> None:
        runtime = load("cupy").cuda.runtime
        self.nbytes, self.index = nbytes, index
        size = nbytes + -nbytes % _BLOCK
        with driver.on(index):
            try:
                self._address: int = runtime.malloc(size)
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                streams.release_cached_memory(index)
                self._address = runtime.malloc(size)
        streams.on_collection(self, functools.partial(_free, index, self._address))

    def view(self) -> torch.Tensor:
        return _tensor(self._address, self.nbytes, self.index, self)

    @functools.cached_property
    def handle(self) -> bytes:
        """Made once, because each export leaks a little."""
        with driver.on(self.index):
            handle: bytes = load("cupy").cuda.runtime.ipcGetMemHandle(self._address)
        _exported[handle] = self
        return handle


class _Mapping:
    pass


def attach(handle: bytes, nbytes: int, index: int) -> torch.Tensor:
    """Map an allocation for use on this GPU, until the last view is dropped."""
    if own := _exported.get(handle):  # CUDA does not let a process open its own handle
        return own.view()
    mapping = _Mapping()
    with driver.on(index):
        address = load("cupy").cuda.runtime.ipcOpenMemHandle(handle)
    streams.on_collection(mapping, functools.partial(driver.unmap, index, address))
    return _tensor(address, nbytes, index, mapping)


def _free(index: int, address: int) -> None:
    with driver.on(index):
        load("cupy").cuda.runtime.free(address)


def _tensor(address: int, nbytes: int, index: int, owner: object) -> torch.Tensor:
    cupy = load("cupy")
    with driver.on(index):
        pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, owner, index), 0)
        return torch.from_dlpack(cupy.ndarray((nbytes,), "uint8", pointer))  # type: ignore[attr-defined]
