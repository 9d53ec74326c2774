"""Deltas of GPU tensors. On the stand-ins the kernel's own source runs, compiled for the host."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.gpu.standins import require
from tests.resilience.test_delta_codec import round_trip
from transport._runtime.cuda import changes, driver, streams

from . import rigs
from .standins import native

_HARNESS = """
#define __global__
#define __popc __builtin_popcount
#define atomicAdd __sync_fetch_and_add
static thread_local struct { unsigned x; } blockIdx, threadIdx;
%s
extern "C" void scan(u64 blocks, u64 threads, const unsigned char* a, const unsigned char* b, u64 nbytes,
                     u64 itemsize, u64* found, u64 limit) {
  const u64 beyond = found[limit + 1];
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) find_changes(a, b, nbytes, itemsize, found, limit);
  if (found[limit + 1] != beyond) __builtin_trap();
}
"""


def _host_kernel(code, name):
    from .standins import cuda

    scan = native.library(_HARNESS % code, f"lib{name}.so").scan
    scan.argtypes = [ctypes.c_uint64] * 8

    def run(grid, block, a, b, nbytes, itemsize, address, limit):
        found = np.ctypeslib.as_array((ctypes.c_uint64 * (limit + 1)).from_address(address))
        guarded = np.append(found, np.uint64(1 << 60))
        scan(*grid, *block, a, b, nbytes, itemsize, guarded.ctypes.data, limit)
        found[:] = guarded[:-1]

    def launch(grid, block, args):
        cuda.need_context("a launch")
        require(cuda._stack("streams"), "a launch on the default stream")
        require(grid[0] > 0 and [type(value) for value in args] == [np.uint64] * 6, "a bad launch")
        cuda._stack("streams")[-1].queued.append(lambda: run(grid, block, *map(int, args)))

    return launch


def _round_trips(parent, case, cupy):
    if not cupy:
        sys.modules["cupy"] = None
    elif case.name.endswith("standin"):
        sys.modules["cupy"].RawKernel = _host_kernel
    device = torch.empty(0, device=case.device).device
    assert (changes.kernel(device, streams.gpu(device)) is not None) == cupy
    for seed in range(120):
        round_trip(seed, device)


@pytest.mark.parametrize("case", rigs.cases("cuda_ipc"))
@pytest.mark.parametrize("cupy", [True, False], ids=["kernel", "torch"])
def test_any_piece_of_any_tile_is_patched_exactly(spawn, case, cupy):
    rigs.start(spawn, case, _round_trips, cupy).recv()


def _compile_and_call(parent):
    import cupy
    from cupy.cuda import compiler

    from .standins import cuda

    driver._api, streams.cuda = lambda: cuda.driver_api, cuda.torch_cuda
    streams.cuda.Stream = lambda *_, **__: SimpleNamespace(__cuda_stream__=lambda: (0, 1234), synchronize=int)
    data = torch.zeros(8, dtype=torch.uint8)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError) as caught:
        changes._launch(cupy.RawKernel(changes.source(), "find_changes"), data, data, 2, 1, 0)
    assert caught.value.status in (35, 100)  # no driver, or no device
    assert changes.kernel(data.device, 0) is None  # one that cannot run is not used
    compiler._get_arch_for_options_for_nvrtc = lambda arch: (f"-arch=sm_{arch}", "cubin")
    return [compiler.compile_using_nvrtc(changes.source(), arch=arch)[0] for arch in ("80", "90")]


def test_nvrtc_compiles_the_kernel_and_cupy_takes_the_call(spawn):
    for binary in spawn(_compile_and_call, env={"CUDA_VISIBLE_DEVICES": ""}).recv():
        assert binary.startswith(b"\x7fELF")
        assert b"find_changes" in binary
