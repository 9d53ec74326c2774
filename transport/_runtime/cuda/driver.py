"""The CUDA driver, through cuda-bindings.

torch and CuPy hold the GIL in several of these calls. One that waits for a kernel would then stop the
heartbeats, and the very threads that revoke the kernel.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import BackendUnavailable, TransportError
from .libraries import load

HANDLE_BYTES = 64
PRIORITY = -1  # above the application's own work, so that a transfer is not starved


class CudaError(TransportError):
    """A call into the CUDA driver has failed."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


@functools.cache
def _api() -> Any:
    return load("cuda.bindings.driver")


@functools.cache
def available() -> bool:
    """CUDA builds of torch bring cuda-bindings. With any other build, torch's own calls have to do."""
    try:
        return not torch.version.hip and bool(_api())
    except BackendUnavailable:
        return False


def _call(name: str, *arguments: Any) -> Any:
    status, *values = getattr(_api(), name)(*arguments)
    if status != _api().CUresult.CUDA_SUCCESS:
        raise CudaError(f"{name} failed with {status.name}", status.name)
    return values[0] if values else None


@functools.cache
def _context(index: int) -> Any:
    """The primary context, which torch, CuPy and NCCL all use."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextlib.contextmanager
def on(index: int) -> Iterator[None]:
    """Select a GPU, in relaxed capture mode.

    torch captures graphs in global mode, where an allocation or a wait on any other thread is an error that
    also invalidates the capture. Relaxed mode exempts this thread.
    """
    _call("cuCtxPushCurrent", _context(index))
    relaxed = _api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", mode)
        _call("cuCtxPopCurrent")


def new_stream(index: int) -> int:
    """One that nothing else uses. torch deals its own from a small pool, which FSDP2's collectives share."""
    with on(index):
        flags = int(_api().CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(_call("cuStreamCreateWithPriority", flags, PRIORITY))


def allocate(index: int, nbytes: int) -> int:
    with on(index):
        return int(_call("cuMemAlloc", nbytes))


def free(index: int, address: int) -> None:
    with on(index):
        _call("cuMemFree", address)


def export(index: int, address: int) -> bytes:
    with on(index):
        handle = _call("cuIpcGetMemHandle", address)
    return ctypes.string_at(handle.getPtr(), HANDLE_BYTES)


def open_export(index: int, exported: bytes) -> int:
    handle = _api().CUipcMemHandle()
    (ctypes.c_char * HANDLE_BYTES).from_address(handle.getPtr()).raw = exported
    with on(index):
        flags = int(_api().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return int(_call("cuIpcOpenMemHandle", handle, flags))


def close_export(index: int, address: int) -> None:
    with on(index):
        _call("cuIpcCloseMemHandle", address)


def lock_pages(index: int, address: int, nbytes: int) -> bool:
    """Page-lock host memory for every GPU. Returns whether kernels can reach it at its host address."""
    with on(index):
        flags = _api().CU_MEMHOSTREGISTER_PORTABLE | _api().CU_MEMHOSTREGISTER_DEVICEMAP
        _call("cuMemHostRegister", address, nbytes, flags)
        return int(_call("cuMemHostGetDevicePointer", address, 0)) == address


def unlock_pages(index: int, address: int) -> None:
    with on(index):
        _call("cuMemHostUnregister", address)


class Stream:
    """A stream with a few events to mark places in it. It is only ever polled."""

    def __init__(self, index: int, marks: int) -> None:
        self._index = index
        self.handle = new_stream(index)
        with on(index):
            untimed = int(_api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._events = [_call("cuEventCreate", untimed) for _ in range(marks)]

    def mark(self, which: int) -> None:
        with on(self._index):
            _call("cuEventRecord", self._events[which], self.handle)

    def passed(self, which: int) -> bool:
        results = _api().CUresult
        with on(self._index):
            (status,) = _api().cuEventQuery(self._events[which])
        if status not in (results.CUDA_SUCCESS, results.CUDA_ERROR_NOT_READY):
            raise TransportError(f"GPU {self._index} failed with {status.name}")
        return bool(status == results.CUDA_SUCCESS)

    def close(self) -> None:
        """Does not wait: the driver frees these once the queued work has ended."""
        with on(self._index):
            for event in self._events:
                _call("cuEventDestroy", event)
            _call("cuStreamDestroy", self.handle)
