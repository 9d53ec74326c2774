"""Long-lived byte buffers, and raw access to host memory."""

import contextlib
import ctypes
import fcntl
import logging
import mmap
import os
import secrets
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from . import descriptors
from .cuda import ipc, pinning, streams
from .errors import BackendUnavailable
from .faults import fault_point

log = logging.getLogger("transport")
CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ, _POPULATED_AT_ONCE = 22, 8 << 20
_MADV_COLLAPSE, _MAP_FIXED = 25, 0x10
_Anywhere = ctypes.c_char * (1 << 46)  # one array type for every size: making a type costs microseconds
_ADDRESS_SPACE = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")  # slicing it is quick
_COPY = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_libc = ctypes.CDLL(None)
_MAP = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_mmap = ctypes.CFUNCTYPE(*_MAP, use_errno=True)(("mmap", _libc))
_memmove_holding_gil = ctypes.PYFUNCTYPE(*_COPY)(("memmove", _libc))


class Buffer:
    """Bytes that are reused for many transfers.

    Other processes on this host can map a `shared` one: by `fd` on the host, and by `allocation` on a GPU.
    A `pinned` one on the host is page-locked if this process uses a GPU.
    """

    def __init__(
        self, nbytes: int, device: torch.device = CPU, *, shared: bool = False, pinned: bool = False
    ) -> None:
        self.id = secrets.randbits(63)
        self.abandoned = False
        """Set when a read into it could not be stopped. It may change at any time, so use another."""
        self.fd: int | None = None
        self.allocation: ipc.Allocation | None = None
        nbytes, index = max(nbytes, 1), streams.gpu(device)
        locker = streams.in_use() if pinned and index is None else None
        tensor = self._shared(nbytes, index) if shared else None
        if tensor is None:
            tensor = empty((nbytes,), torch.uint8, device) if locker is None else _whole_pages(nbytes)
        self.tensor: torch.Tensor = tensor
        self._pinned = None if locker is None else pinning.pin(tensor, locker)

    def _shared(self, nbytes: int, index: int | None) -> torch.Tensor | None:
        try:
            if index is not None:
                self.allocation = ipc.Allocation(nbytes, index)
                return self.allocation.view()
            fd = memfd(nbytes)
            weakref.finalize(self, os.close, fd)
            tensor = map_fd(fd, writable=True, populate=True)
        except (OSError, BackendUnavailable) as error:
            log.info("shared memory is refused (%s), so readers on this host get a copy", error)
            return None
        self.fd = fd
        return tensor


def _whole_pages(nbytes: int) -> torch.Tensor:
    """CUDA refuses copies from memory that is locked in part, as a neighbour on the same page would be."""
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_DONTFORK)  # a fork copies locked pages at once
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)  # locking takes time for each page, and stalls the process
    return torch.frombuffer(mapping, dtype=torch.uint8)


def memfd(nbytes: int) -> int:
    """Anonymous shared memory: it has no name to leave behind, and /dev/shm's size does not limit it."""
    fd = os.memfd_create("rl-bridge", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, nbytes)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)  # no SIGBUS for readers
        descriptors.own(fd)
    except OSError:
        os.close(fd)
        raise
    return fd


def map_fd(fd: int, *, writable: bool, populate: bool = False) -> torch.Tensor:
    """The whole file as bytes. The mapping lasts as long as any view of the tensor."""
    nbytes = os.fstat(fd).st_size
    # Huge pages need an aligned address, which Python's mmap cannot ask for. So it owns a larger range.
    mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    address += -address % _HUGE_PAGE
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if _mmap(address, nbytes, protection, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    descriptors.parents_only(mapping).madvise(mmap.MADV_DONTFORK)  # data-loader workers would keep it alive
    if populate:
        _populate(address, nbytes)
    # torch has no read-only tensors and warns about read-only buffers, so hand it the bare address.
    array = _Anywhere.from_address(address)
    array.mapping = mapping  # type: ignore[attr-defined]
    return torch.frombuffer(array, dtype=torch.uint8, count=nbytes)


def _populate(address: int, nbytes: int) -> None:
    """Give new shared memory its pages, huge ones where the kernel can (Linux 6.1), which speeds up reads.

    MAP_POPULATE would stop the whole process, heartbeats too, for as long as a large model takes.
    """
    huge = True
    for start in range(address, address + nbytes, _POPULATED_AT_ONCE):
        size = min(_POPULATED_AT_ONCE, address + nbytes - start)
        fault_point("memory.populating", size)
        if huge := huge and size == _POPULATED_AT_ONCE:
            host_view(start, size)[::_HUGE_PAGE].tobytes()  # a range with no page at all is left alone
            # After one refusal, the kernel would only compact memory in vain.
            huge = not _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)
        if _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_POPULATE_READ):
            break  # before Linux 5.14, pages come when they are first touched


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, on huge pages where it is large: first touching small ones is slower than a network."""
    if (index := streams.gpu(device)) is not None:
        return streams.empty(shape, dtype, index)
    tensor = torch.empty(shape, dtype=dtype, device=device)
    _advise_if_large(tensor, mmap.MADV_HUGEPAGE)
    return tensor


def give_back(scratch: torch.Tensor) -> None:
    """Free a large host tensor's pages until it is next written. It keeps its address, and loses its values."""
    _advise_if_large(scratch, mmap.MADV_DONTNEED)


def _advise_if_large(tensor: torch.Tensor, advice: int) -> None:
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        size = (tensor.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE  # only pages that are wholly its own
        _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(size), advice)


def host_view(address: int, nbytes: int) -> memoryview:
    """The caller keeps the memory alive."""
    return _ADDRESS_SPACE[address : address + nbytes]


def move(destination: int, source: int, nbytes: int) -> None:
    # Getting the GIL back can take longer than a small copy.
    (ctypes.memmove if nbytes > 1 << 17 else _memmove_holding_gil)(destination, source, nbytes)


def offsets(sizes: Iterable[tuple[int, int]]) -> tuple[list[int], int]:
    """Where each (byte count, element size) starts in a payload, and where the payload ends."""
    starts, end = [], 0
    for nbytes, itemsize in sizes:
        if nbytes:
            end += -end % itemsize
        starts.append(end)
        end += nbytes
    return starts, end
