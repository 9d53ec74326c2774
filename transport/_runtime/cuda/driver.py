"""The CUDA driver, through cuda-bindings, for calls that can wait on a stuck kernel.

torch and CuPy hold the GIL in these, which would stop the very threads that revoke the kernel.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ..errors import TransportError
from .libraries import load


@functools.cache
def _api() -> Any:
    return load("cuda.bindings.driver")


def _call(name: str, *arguments: Any) -> Any:
    status, *values = getattr(_api(), name)(*arguments)
    if status != _api().CUresult.CUDA_SUCCESS:
        raise TransportError(f"{name} failed with {status.name}")
    return values[0] if values else None


@functools.cache
def _context(index: int) -> Any:
    """The primary context, which torch, CuPy and NCCL all use."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextlib.contextmanager
def on(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def unmap(index: int, address: int) -> None:
    with on(index):
        _call("cuIpcCloseMemHandle", address)


class Stream:
    """A stream that nothing else can be dealt, as one from torch's pool could be. It is only ever polled."""

    def __init__(self, index: int, marks: int) -> None:
        api, self._index = _api(), index
        with on(index):
            self._stream = _call("cuStreamCreate", int(api.CUstream_flags.CU_STREAM_NON_BLOCKING))
            untimed = int(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._events = [_call("cuEventCreate", untimed) for _ in range(marks)]
        self.handle = int(self._stream)

    def mark(self, which: int) -> None:
        with on(self._index):
            _call("cuEventRecord", self._events[which], self._stream)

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
            _call("cuStreamDestroy", self._stream)
