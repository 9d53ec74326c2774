"""The thin modules against the installed CuPy, cuda-bindings, NVRTC and torch, as far as no GPU is needed.

nccl4py needs no test here: every test on the stand-ins goes through the real one.
"""

import ctypes
import sys
from types import SimpleNamespace

import pytest
import torch

from transport import BackendUnavailable, TransportError
from transport._runtime.cuda import changes, driver, libraries, pieces, streams, sums

from .standins import native

KERNELS = pieces.KERNEL, changes.KERNEL, sums.KERNEL


def _compile_and_call(parent):
    import cupy
    from cupy.cuda import compiler

    from tests.gpu.standins import cuda

    sys.modules["cuda.bindings.driver"], streams.cuda = cuda.driver_api, cuda.torch_cuda
    # CUDA's own answer shows that CuPy took the arguments.
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError) as caught:
        pieces.KERNEL.launch(0, SimpleNamespace(__cuda_stream__=lambda: (0, 1234)), 1, 0, 0, 0)
    assert caught.value.status in (35, 100)  # no driver, or no device
    assert not pieces.works(torch.device("cpu"), 0)
    # CuPy asks the GPU which options to use, so they are given here.
    compiler._get_arch_for_options_for_nvrtc = lambda arch: (f"-arch=sm_{arch}", "cubin")
    return [compiler.compile_using_nvrtc(kernel.source, arch="80")[0] for kernel in KERNELS]


def test_nvrtc_compiles_the_kernels_and_cupy_takes_a_launch(spawn):
    binaries = spawn(_compile_and_call, env={"CUDA_VISIBLE_DEVICES": ""}).recv()
    for kernel, binary in zip(KERNELS, binaries, strict=True):
        assert binary.startswith(b"\x7fELF")
        assert kernel.name.encode() in binary


_LIBCUDA = r"""
#include <cstdio>
#include <cstring>
#include <string>
typedef unsigned long word;
static std::string trace;
static int query = 600, mode = 0;
struct Handle { word words[8]; };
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
  CALL(cuThreadExchangeStreamCaptureMode, (int* wanted) { std::swap(mode, *wanted); return 0; })
  CALL(cuStreamCreateWithPriority, (word* s, unsigned flags, int p) { *s = 7; return note("stream", flags, -p); })
  CALL(cuMemAlloc, (word* address, word size) { *address = 9; return note("allocate", size, mode); })
  CALL(cuMemFree, (word address) { return note("free", address); })
  CALL(cuIpcGetMemHandle, (Handle* handle, word address) { *handle = {{address, 0, 0, 0, 0, 0, 0, 5}}; return 0; })
  CALL(cuIpcOpenMemHandle, (word* at, Handle h, unsigned f) { *at = h.words[0]; return note("map", h.words[7], f); })
  CALL(cuMemHostRegister, (word, word size, unsigned flags) { return note("lock", size, flags); })
  CALL(cuMemHostGetDevicePointer, (word* out, word address, unsigned) { *out = address; return 0; })
  CALL(cuMemHostUnregister, (word address) { return note("unlock", address); })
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
    driver.close_export(3, driver.open_export(3, driver.export(3, driver.allocate(3, 1 << 40))))
    driver.free(3, 9)
    assert driver.lock_pages(3, 4096, 100)
    driver.unlock_pages(3, 4096)
    with pytest.raises(TransportError, match="cuCtxPushCurrent failed with CUDA_ERROR_INVALID_CONTEXT"):
        driver.free(2, 1)
    return libcuda.traced().decode()


def test_cuda_bindings_pass_the_right_values_to_the_driver(spawn):
    assert spawn(_call_driver).recv() == (
        "stream 1 1;event 2 0;record 8 7;destroy 8 0;destroy 7 0;"
        f"allocate {1 << 40} 2;map 5 1;unmap 9 0;free 9 0;lock 100 3;unlock 4096 0;"
    )


def test_torch_has_what_the_stand_in_has():
    from .standins import cuda

    assert vars(cuda.torch_cuda).keys() <= vars(torch.cuda).keys()
    assert hasattr(torch.cuda.Stream, "__cuda_stream__")  # how CuPy is given torch's stream


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(BackendUnavailable, match=r"pip install '\.\[cu13\]'"):
        libraries.load("cupy")
