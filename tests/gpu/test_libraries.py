"""The thin modules against the installed CuPy, cuda-bindings, NVRTC and torch, as far as no GPU is needed.

nccl4py needs no test here: every test on the stand-ins goes through the real one.
"""

import ctypes
import sys
from types import SimpleNamespace

import pytest
import torch

from transport import BackendUnavailable, TransportError
from transport._runtime.cuda import driver, ipc, libraries, pieces

from .standins import native


def _compile(parent):
    from cupy.cuda import compiler

    # CuPy asks the GPU which options to use, so they are given here.
    compiler._get_arch_for_options_for_nvrtc = lambda arch: (f"-arch=sm_{arch}", "cubin")
    return [compiler.compile_using_nvrtc(pieces.source(), arch=arch)[0] for arch in ("80", "90")]


def test_nvrtc_compiles_the_kernel(spawn):
    for binary in spawn(_compile).recv():
        assert binary.startswith(b"\x7fELF")
        assert b"copy_pieces" in binary


def _call_cupy(parent):
    import cupy

    from .standins import cuda

    driver._api = lambda: cuda.driver_api
    allocation = ipc.Allocation.__new__(ipc.Allocation)
    allocation.index, allocation._address = 0, 1 << 40
    pair = torch.zeros(4), torch.zeros(4)
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, 1234))
    kernel = cupy.RawKernel(pieces.source(), "copy_pieces")
    for call in [
        lambda: ipc.Allocation(100, 0),
        lambda: allocation.handle,
        lambda: ipc.attach(bytes(64), 100, 0),
        lambda: ipc._free(0, 1 << 40),
        lambda: ipc._tensor(1 << 40, 100, 0, allocation),
        lambda: pieces.Pieces([pair], 0, kernel).launch(stream),
    ]:
        # CUDA's own answer shows that CuPy took the arguments.
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError) as caught:
            call()
        assert caught.value.status in (35, 100)  # no driver, or no device
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(1 << 40, 100, allocation, 3), 0)
    array = cupy.ndarray((100,), "uint8", pointer)
    assert (array.data.ptr, array.nbytes, array.data.device_id) == (1 << 40, 100, 3)
    assert pieces.kernel(torch.device("cpu"), 0) is None  # one that cannot run is not used


def test_cupy_takes_every_call(spawn):
    spawn(_call_cupy, env={"CUDA_VISIBLE_DEVICES": ""}).recv()


_LIBCUDA = r"""
#include <cstdio>
#include <cstring>
#include <string>
typedef unsigned long word;
static std::string trace;
static int query = 600;
static int note(const char* name, word a = 0, word b = 0) {
  trace += std::string(name) + " " + std::to_string(a) + " " + std::to_string(b) + ";";
  return 0;
}
#define CALL(name, ...) if (!strcmp(symbol, #name)) *out = (void*)+[]__VA_ARGS__;
extern "C" const char* traced() { return trace.c_str(); }
extern "C" void answer(int status) { query = status; }
extern "C" int cuGetProcAddress_v2(const char* symbol, void** out, int, word, void*) {
  *out = nullptr;
  CALL(cuInit, (unsigned) { return 0; })
  CALL(cuDeviceGet, (int* device, int index) { *device = index; return 0; })
  CALL(cuDevicePrimaryCtxRetain, (word* context, int device) { *context = 100 + device; return 0; })
  CALL(cuCtxPushCurrent, (word context) { return context == 103 ? 0 : 201; })
  CALL(cuCtxPopCurrent, (word* context) { *context = 103; return 0; })
  CALL(cuStreamCreate, (word* stream, unsigned flags) { *stream = 7; return note("stream", flags); })
  CALL(cuEventCreate, (word* event, unsigned flags) { *event = 8; return note("event", flags); })
  CALL(cuEventRecord, (word event, word stream) { return note("record", event, stream); })
  CALL(cuEventQuery, (word) { return query; })
  CALL(cuEventDestroy, (word event) { return note("destroy", event); })
  CALL(cuStreamDestroy, (word stream) { return note("destroy", stream); })
  CALL(cuIpcCloseMemHandle, (word address) { return note("unmap", address); })
  return 0;
}
"""


def _call_driver(parent):
    libcuda = native.library(_LIBCUDA, "libcuda.so.1")
    libcuda.traced.restype = ctypes.c_char_p
    stream = driver.Stream(3, marks=1)
    stream.mark(0)
    assert (stream.handle, stream.passed(0)) == (7, False)
    libcuda.answer(0)
    assert stream.passed(0)
    libcuda.answer(700)
    with pytest.raises(TransportError, match="GPU 3 failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        stream.passed(0)
    stream.close()
    driver.unmap(3, 1 << 40)
    with pytest.raises(TransportError, match="cuCtxPushCurrent failed with CUDA_ERROR_INVALID_CONTEXT"):
        driver.unmap(2, 1)
    return libcuda.traced().decode()


def test_cuda_bindings_pass_the_right_values_to_the_driver(spawn):
    expected = f"stream 1 0;event 2 0;record 8 7;destroy 8 0;destroy 7 0;unmap {1 << 40} 0;"
    assert spawn(_call_driver).recv() == expected


def test_torch_has_what_the_stand_in_has():
    from .standins import cuda

    assert vars(cuda.torch_cuda).keys() <= vars(torch.cuda).keys()
    assert hasattr(torch.cuda.Stream, "__cuda_stream__")  # how CuPy is given torch's stream


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(BackendUnavailable, match=r"pip install 'rl-bridge\[cu13\]'"):
        libraries.load("cupy")
