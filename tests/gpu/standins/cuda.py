"""torch.cuda, the driver and CuPy, as far as the product may use them: any other name is an error.

"GPU memory" that can be exported is a memfd. As on a GPU, a kernel runs late (when its stream is waited
for), and memory holds rubbish when it is new and when it has been freed.
"""

import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import secrets
import struct
import sys
import threading
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver as real_driver

from transport._runtime.cuda import driver, streams

from . import native, require

RUBBISH = 0xA5
calls = []
"""Names of the calls that tests count."""
raw_streams = {}
"""Handle → the last NCCL kernel queued on it."""
_thread = threading.local()
_handles = itertools.count(1000)
_events, _allocations, _mappings = {}, {}, {}
_OK = real_driver.CUresult.CUDA_SUCCESS


def _stack(name):
    return vars(_thread).setdefault(name, [])


@contextlib.contextmanager
def _pushed(name, value):
    _stack(name).append(value)
    try:
        yield
    finally:
        _stack(name).pop()


def need_context(call):
    require(_stack("contexts"), f"{call} on a thread that has selected no GPU")


class Stream:
    def __init__(self, device=None, priority=0):
        self.queued = []

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


class Event:
    def __init__(self, blocking=False):
        self._work = Stream()

    def record(self, stream):
        self._work.queued, stream.queued = stream.queued, []

    def synchronize(self):
        self._work.synchronize()


callers_stream = Stream()
"""Work that a test appends to `queued` happens only if an event is recorded after it, and waited for."""


def _uuids():
    return os.environ.get("STANDIN_GPUS", f"gpu-of-{os.getpid()}").split(",")


torch_cuda = SimpleNamespace(
    Stream=Stream,
    Event=Event,
    device=lambda index: contextlib.nullcontext(),
    stream=lambda stream: contextlib.nullcontext(),
    current_stream=lambda index: callers_stream,
    device_count=lambda: len(_uuids()),
    get_device_properties=lambda index: SimpleNamespace(uuid=_uuids()[index]),
    can_device_access_peer=lambda index, other: "STANDIN_NO_PEER_ACCESS" not in os.environ,
    empty_cache=lambda: calls.append("empty_cache"),
)


def _new(table):
    need_context("making a stream or an event")
    table[handle := next(_handles)] = None
    return _OK, handle


def _create_stream(flags):
    require(flags == 1, "a blocking stream would hold up the default stream")
    return _new(raw_streams)


def _record(event, stream):
    kernel = raw_streams[stream]
    require(kernel is None or kernel.launched, "a stream was used while its NCCL call was in progress")
    _events[event] = kernel
    return (_OK,)


def _query(event):
    require(_events[event], "an event was queried before it was recorded")
    return (_OK if _events[event].ended else real_driver.CUresult.CUDA_ERROR_NOT_READY,)


def _unmap(address):
    need_context("cuIpcCloseMemHandle")
    calls.append("unmap")
    _mappings.pop(address).close()
    return (_OK,)


def _ok(_=None):
    return (_OK,)


driver_api = SimpleNamespace(
    CUresult=real_driver.CUresult,
    CUstream_flags=real_driver.CUstream_flags,
    CUevent_flags=real_driver.CUevent_flags,
    cuInit=_ok,
    cuDeviceGet=lambda index: (_OK, index),
    cuDevicePrimaryCtxRetain=lambda device: (_OK, device),
    cuCtxPushCurrent=lambda context: _ok(_stack("contexts").append(context)),
    cuCtxPopCurrent=lambda: (_OK, _stack("contexts").pop()),
    cuStreamCreate=_create_stream,
    cuStreamDestroy=_ok,
    cuEventCreate=lambda flags: _new(_events),
    cuEventDestroy=lambda event: _ok(_events.pop(event)),
    cuEventRecord=_record,
    cuEventQuery=_query,
    cuIpcCloseMemHandle=_unmap,
)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def _address(mapping):
    return np.frombuffer(mapping, np.uint8).ctypes.data


def _malloc(size):
    need_context("cudaMalloc")
    if "STANDIN_CACHE_FILLS_GPU" in os.environ and "empty_cache" not in calls:
        raise CUDARuntimeError(2)
    fd = os.memfd_create("stand-in")
    os.ftruncate(fd, size)
    mapping = mmap.mmap(fd, size)
    mapping[:4096] = bytes([RUBBISH]) * 4096
    _allocations[_address(mapping)] = SimpleNamespace(fd=fd, mapping=mapping, exported=False)
    return _address(mapping)


def _free(address):
    need_context("cudaFree")
    calls.append("free")
    allocation = _allocations.pop(address)
    ctypes.memset(address, RUBBISH, len(allocation.mapping))
    allocation.mapping.close()
    os.close(allocation.fd)


def _export(address):
    need_context("cudaIpcGetMemHandle")
    require(address in _allocations, "only the start of a plain allocation can be exported")
    require(not _allocations[address].exported, "an allocation was exported twice, which leaks")
    _allocations[address].exported = True
    calls.append("export")
    return struct.pack("ii", os.getpid(), _allocations[address].fd) + secrets.token_bytes(56)


def _open(handle):
    need_context("cudaIpcOpenMemHandle")
    pid, fd = struct.unpack("ii56x", handle)
    require(pid != os.getpid(), "a process cannot open its own handle")
    calls.append(f"open on {_stack('contexts')[-1]}")
    try:
        if "STANDIN_REFUSE_IPC" in os.environ:
            raise OSError(errno.EPERM, "refused")
        with open(f"/proc/{pid}/fd/{fd}", "r+b") as file:
            access = mmap.ACCESS_READ
            mapping = mmap.mmap(-1, 4096) if "STANDIN_BAD_IOMMU" in os.environ else None
            mapping = mapping or mmap.mmap(file.fileno(), 0, access=access)
    except OSError as error:
        raise CUDARuntimeError(400) from error
    _mappings[_address(mapping)] = mapping
    return _address(mapping)


def _ndarray(shape, dtype, memory):
    array = (ctypes.c_char * memory.size).from_address(memory.address)
    array.owner = memory.owner
    return np.frombuffer(array, dtype).reshape(shape)


class RawKernel:
    def __init__(self, code, name):
        self._launch = native.host_kernel(code, name)

    def __call__(self, grid, block, args):
        need_context("a launch")
        require(_stack("streams"), "a launch on the default stream")
        require(0 < grid[0] < 2**31 and 0 < block[0] <= 1024, "a launch of a bad shape")
        require([type(value) for value in args] == [np.uint64, np.int64], "arguments of the wrong types")
        calls.append("launch")
        _stack("streams")[-1].queued.append(lambda: self._launch(*grid, *block, *map(int, args)))


cupy = SimpleNamespace(
    RawKernel=RawKernel,
    ndarray=_ndarray,
    cuda=SimpleNamespace(
        Stream=SimpleNamespace(from_external=lambda stream: _pushed("streams", stream)),
        UnownedMemory=lambda address, size, owner, device_id: SimpleNamespace(**locals()),
        MemoryPointer=lambda memory, offset: memory,
        runtime=SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            malloc=_malloc,
            free=_free,
            ipcGetMemHandle=_export,
            ipcOpenMemHandle=_open,
        ),
    ),
    __spec__=None,
)


def install():
    sys.modules["cupy"] = cupy
    driver._api = lambda: driver_api
    streams.cuda = torch_cuda
    streams.gpu = lambda device: int(os.environ.get("STANDIN_INDEX", 0))
    streams.empty = lambda shape, dtype, index: torch.empty(shape, dtype=dtype)
