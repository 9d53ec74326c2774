"""Builds C++ for the host, once for each source."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

_CACHE = Path(__file__).parent / "__pycache__"


def library(source, soname):
    path = _CACHE / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}-{soname}"
    if not path.exists():
        _CACHE.mkdir(exist_ok=True)
        partial = f"{path}.{os.getpid()}"
        # A misaligned access faults on a GPU, so it traps here too.
        traps = "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
        flags = f"-std=c++17 -O2 -shared -fPIC -Wl,-Bsymbolic {traps}"
        command = ["c++", *flags.split(), f"-Wl,-soname,{soname}", "-x", "c++", "-", "-o", partial]
        subprocess.run(command, input=source, text=True, check=True)
        os.replace(partial, path)
    return ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)


_HARNESS = """
#include <stddef.h>
#include <stdint.h>
#include <utility>
#define __device__
#define __global__
#define __popc __builtin_popcount
#define atomicAdd __sync_fetch_and_add
static thread_local struct { unsigned x; } gridDim, blockIdx, threadIdx;
// Threads run from the last to the first, so a higher lane has always offered its value already.
static uint64_t __shfl_down_sync(unsigned, uint64_t value, int lanes) {
  static thread_local uint64_t offered[17][32];
  const unsigned lane = threadIdx.x %% 32;
  offered[lanes][lane] = value;
  return lane + lanes < 32 ? offered[lanes][lane + lanes] : value;
}
%(source)s
template <typename... Parameters, size_t... Places>
static void call(void (*kernel)(Parameters...), const uint64_t* arguments, std::index_sequence<Places...>) {
  kernel((Parameters)arguments[Places]...);
}
template <typename... Parameters>
static constexpr size_t arity(void (*)(Parameters...)) { return sizeof...(Parameters); }
extern "C" void launch(unsigned blocks, unsigned threads, const uint64_t* arguments, size_t count) {
  if (count != arity(%(name)s)) __builtin_trap();
  for (blockIdx.x = gridDim.x = blocks; blockIdx.x--;)
    for (threadIdx.x = threads; threadIdx.x--;)
      call(%(name)s, arguments, std::make_index_sequence<arity(%(name)s)>());
}
"""


def host_kernel(source, name):
    """`launch(blocks, threads, arguments)`, which runs a CUDA kernel's own source thread by thread."""
    launch = library(_HARNESS % {"source": source, "name": name}, f"lib{name}.so").launch
    return lambda blocks, threads, arguments: launch(
        blocks, threads, (ctypes.c_uint64 * len(arguments))(*arguments), ctypes.c_size_t(len(arguments))
    )
