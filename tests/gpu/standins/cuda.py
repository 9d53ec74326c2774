"""torch.cuda, the driver and CuPy, as far as the product may use them: any other name is an error.

"GPU memory" that can be exported is a memfd. As on a GPU, a kernel runs late (when its stream is waited
for), and memory holds rubbish when it is new and when it has been freed.

On the library's own threads it is a breach to:

- call CUDA in global capture mode, which would invalidate a graph that the application is capturing;
- use the default stream, or one from torch's pool, which the application's collectives share;
- have a kernel write memory that was allocated on the default stream, whose kernels may still be using it;
- lock pages that have not been touched, which stalls every thread of the process;
- open a handle twice, or while another mapping is being closed.
"""

import contextlib
import ctypes
import errno
import functools
import itertools
import mmap
import os
import secrets
import struct
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver as real_driver

from transport._runtime.cuda import streams

from . import native, require

RUBBISH = 0xA5
WAITS_FOR_THE_WHOLE_GPU = {"malloc", "free", "open", "unmap", "lock", "unlock", "empty_cache"}
calls = []
"""Names of the calls that tests count."""
to_host = []
"""The size of each tensor that the library's threads have called `cpu` on."""
raw_streams = {}
"""Handle → the last NCCL kernel queued on it."""
locked = {}
_thread = threading.local()
_handles = itertools.count(1000)
_events, _allocations, _mappings = {}, {}, {}
_closing = set()
_on_the_default_stream = weakref.WeakValueDictionary()  # storages that the library's threads have made there
_RESULT, _MODE = real_driver.CUresult, real_driver.CUstreamCaptureMode
_OK = _RESULT.CUDA_SUCCESS


def _stack(name):
    return vars(_thread).setdefault(name, [])


@contextlib.contextmanager
def _pushed(name, value):
    _stack(name).append(value)
    try:
        yield
    finally:
        _stack(name).pop()


def _ours():
    return threading.current_thread().name.startswith("rl-bridge")


def need_context(call):
    require(_stack("contexts"), f"{call} on a thread that has selected no GPU")
    relaxed = getattr(_thread, "mode", None) == _MODE.CU_STREAM_CAPTURE_MODE_RELAXED
    require(relaxed, f"{call} in global capture mode")


class Stream:
    def __init__(self):
        self.queued = []

    def synchronize(self):
        if _ours():
            need_context("a wait")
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


def _current_stream(index):
    require(not _ours(), "the default stream was used")
    return callers_stream


def _external_stream(handle, index):
    require(handle in raw_streams, "a stream that the driver did not make")
    return Stream()


def _uuids():
    return os.environ.get("STANDIN_GPUS", f"gpu-of-{os.getpid()}").split(",")


def _memory_info(index):
    need_context("cudaMemGetInfo")
    return int(os.environ.get("STANDIN_FREE_BYTES", 16 << 30)), 80 << 30


torch_cuda = SimpleNamespace(
    Stream=lambda *_, **__: require(False, "a stream from torch's pool"),
    ExternalStream=_external_stream,
    Event=Event,
    device=lambda index: contextlib.nullcontext(),
    stream=lambda stream: _pushed("current", stream),
    current_stream=_current_stream,
    device_count=lambda: len(_uuids()),
    get_device_properties=lambda index: SimpleNamespace(uuid=_uuids()[index]),
    can_device_access_peer=lambda index, other: "STANDIN_NO_PEER_ACCESS" not in os.environ,
    empty_cache=lambda: calls.append("empty_cache"),
    is_initialized=lambda: False,
    mem_get_info=_memory_info,
    memory_reserved=lambda index: 0,
    max_memory_reserved=lambda index: int(os.environ.get("STANDIN_PEAK_BYTES", 0)),
)


def _new(table):
    need_context("making a stream or an event")
    table[handle := next(_handles)] = None
    return _OK, handle


def _create_stream(flags, priority):
    require(flags == 1, "a blocking stream would hold up the default stream")
    calls.append("stream")
    return _new(raw_streams)


def _exchange_mode(mode):
    before, _thread.mode = getattr(_thread, "mode", _MODE.CU_STREAM_CAPTURE_MODE_GLOBAL), mode
    return _OK, before


def _record(event, stream):
    need_context("cuEventRecord")
    kernel = raw_streams[stream]
    require(kernel is None or kernel.launched, "a stream was used while its NCCL call was in progress")
    _events[event] = kernel
    return (_OK,)


def _query(event):
    need_context("cuEventQuery")
    require(_events[event], "an event was queried before it was recorded")
    return (_OK if _events[event].ended else _RESULT.CUDA_ERROR_NOT_READY,)


def _address(mapping):
    return np.frombuffer(mapping, np.uint8).ctypes.data


def _malloc(size):
    need_context("cuMemAlloc")
    if "STANDIN_CACHE_FILLS_GPU" in os.environ and "empty_cache" not in calls:
        return _RESULT.CUDA_ERROR_OUT_OF_MEMORY, None
    calls.append("malloc")
    fd = os.memfd_create("stand-in")
    os.ftruncate(fd, size)
    mapping = mmap.mmap(fd, size)
    mapping[:4096] = bytes([RUBBISH]) * 4096
    _allocations[_address(mapping)] = SimpleNamespace(fd=fd, mapping=mapping, exported=False)
    return _OK, _address(mapping)


def _free(address):
    need_context("cuMemFree")
    calls.append("free")
    allocation = _allocations.pop(address)
    ctypes.memset(address, RUBBISH, len(allocation.mapping))
    allocation.mapping.close()
    os.close(allocation.fd)
    return (_OK,)


def _export(address):
    need_context("cuIpcGetMemHandle")
    require(address in _allocations, "only the start of a plain allocation can be exported")
    require(not _allocations[address].exported, "an allocation was exported twice, which leaks")
    _allocations[address].exported = True
    calls.append("export")
    handle = real_driver.CUipcMemHandle()
    contents = struct.pack("ii", os.getpid(), _allocations[address].fd) + secrets.token_bytes(56)
    ctypes.memmove(handle.getPtr(), contents, 64)
    return _OK, handle


def _open(handle, flags):
    need_context("cuIpcOpenMemHandle")
    handle = ctypes.string_at(handle.getPtr(), 64)
    pid, fd = struct.unpack("ii56x", handle)
    require(pid != os.getpid(), "a process cannot open its own handle")
    require(flags == 1, "a mapping without peer access")
    require(all(handle != other for other, _ in list(_mappings.values())), "a handle was opened twice")
    require(not _closing, "a handle was opened while a mapping was being closed")
    calls.extend(["open", f"open on {_stack('contexts')[-1]}"])
    try:
        if "STANDIN_REFUSE_IPC" in os.environ:
            raise OSError(errno.EPERM, "refused")
        with open(f"/proc/{pid}/fd/{fd}", "r+b") as file:
            mapping = mmap.mmap(-1, 4096) if "STANDIN_BAD_IOMMU" in os.environ else None
            mapping = mapping or mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return _RESULT.CUDA_ERROR_INVALID_HANDLE, None
    _mappings[_address(mapping)] = handle, mapping
    return _OK, _address(mapping)


def _unmap(address):
    need_context("cuIpcCloseMemHandle")
    _closing.add(address)
    time.sleep(0.02)  # it waits for the whole GPU
    _mappings.pop(address)[1].close()
    _closing.remove(address)
    calls.append("unmap")
    return (_OK,)


def _lock(address, nbytes, flags):
    need_context("cuMemHostRegister")
    require(address % mmap.PAGESIZE == 0 and flags == 3, "part of a page was locked, or for only one GPU")
    present = np.zeros(-(-nbytes // mmap.PAGESIZE), np.uint8)
    ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), present.ctypes)
    require((present & 1).all(), "pages were locked before they had been touched")
    calls.append("lock")
    locked[address] = nbytes
    return (_OK,)


def _unlock(address):
    need_context("cuMemHostUnregister")
    calls.append("unlock")
    del locked[address]
    return (_OK,)


def _ok(_=None):
    return (_OK,)


_CONSTANTS = """CUresult CUstream_flags CUevent_flags CUstreamCaptureMode CUipcMemHandle CUipcMem_flags
CU_MEMHOSTREGISTER_PORTABLE CU_MEMHOSTREGISTER_DEVICEMAP"""
driver_api = SimpleNamespace(
    **{name: getattr(real_driver, name) for name in _CONSTANTS.split()},
    __spec__=None,
    cuInit=_ok,
    cuDeviceGet=lambda index: (_OK, index),
    cuDevicePrimaryCtxRetain=lambda device: (_OK, device),
    cuCtxPushCurrent=lambda context: _ok(_stack("contexts").append(context)),
    cuCtxPopCurrent=lambda: (_OK, _stack("contexts").pop()),
    cuThreadExchangeStreamCaptureMode=_exchange_mode,
    cuStreamCreateWithPriority=_create_stream,
    cuStreamDestroy=_ok,
    cuEventCreate=lambda flags: _new(_events),
    cuEventDestroy=lambda event: _ok(_events.pop(event)),
    cuEventRecord=_record,
    cuEventQuery=_query,
    cuMemAlloc=_malloc,
    cuMemFree=_free,
    cuIpcGetMemHandle=_export,
    cuIpcOpenMemHandle=_open,
    cuIpcCloseMemHandle=_unmap,
    cuMemHostRegister=_lock,
    cuMemHostGetDevicePointer=lambda address, flags: (_OK, address),
    cuMemHostUnregister=_unlock,
)


def _wrap(address, nbytes, index, owner):
    array = (ctypes.c_char * nbytes).from_address(address)
    array.owner = owner
    return torch.frombuffer(array, dtype=torch.uint8)


class RawKernel:
    """Runs the kernel's own source, compiled for the host."""

    def __init__(self, code, name):
        self._name, self._launch = name, native.host_kernel(code, name)

    def __call__(self, grid, block, args):
        need_context("a launch")
        require(_stack("streams"), "a launch on the default stream")
        require(0 < grid[0] < 2**31 and 0 < block[0] <= 1024, "a launch of a bad shape")
        require({type(value) for value in args} == {np.uint64}, "arguments of the wrong types")
        args = list(map(int, args))
        for storage in map(weakref.ref.__call__, _on_the_default_stream.valuerefs()):
            if storage is not None:
                offsets = self._written(args) - storage.data_ptr()
                inside = (offsets >= 0) & (offsets < storage.nbytes())
                require(not inside.any(), "a side stream wrote memory from the default stream's pool")
        calls.append(self._name)
        _stack("streams")[-1].queued.append(lambda: self._launch(*grid, *block, args))

    def _written(self, args):
        if self._name != "copy_pieces":
            return np.array([args[{"mixed_sum": 3, "find_changes": 4}[self._name]]])
        return np.ctypeslib.as_array((ctypes.c_int64 * 18 * args[1]).from_address(args[0]))[:, 1]


cupy = SimpleNamespace(
    RawKernel=RawKernel,
    cuda=SimpleNamespace(Stream=SimpleNamespace(from_external=lambda stream: _pushed("streams", stream))),
    __spec__=None,
)


def _watched(allocate):
    @functools.wraps(allocate)
    def watched(*args, **options):
        tensor = allocate(*args, **options)
        if _ours() and not _stack("current") and options.get("device") != "cpu":  # meant for the host
            _on_the_default_stream[tensor.data_ptr()] = tensor.untyped_storage()
        return tensor

    return watched


def _cpu(tensor):
    if _ours():
        require(_stack("current"), "a copy to the host on the default stream")
        to_host.append(tensor.nbytes)
    return tensor


def install():
    sys.modules.update({"cupy": cupy, "cuda.bindings.driver": driver_api})
    streams.cuda = torch_cuda
    streams.gpu = lambda device: int(os.environ.get("STANDIN_INDEX", 0))
    streams.empty = streams.scratch = lambda shape, dtype, index, new=torch.empty: new(shape, dtype=dtype)
    streams.wrap = _wrap
    for name in ("empty", "empty_like", "zeros", "zeros_like"):
        setattr(torch, name, _watched(getattr(torch, name)))
    for name in ("new_empty", "new_zeros", "clone"):
        setattr(torch.Tensor, name, _watched(getattr(torch.Tensor, name)))
    torch.Tensor.cpu = _cpu
