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
        flags = "-std=c++17 -O2 -shared -fPIC -fsanitize=alignment -fsanitize-undefined-trap-on-error"
        command = ["c++", *flags.split(), f"-Wl,-soname,{soname}", "-x", "c++", "-", "-o", partial]
        subprocess.run(command, input=source, text=True, check=True)
        os.replace(partial, path)
    return ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)


def host_kernel(source, name):
    """`launch(blocks, threads, address, count)`, which runs a CUDA kernel's own source thread by thread."""
    harness = f"""
    #define __device__
    #define __global__
    static thread_local struct {{ unsigned x; }} blockIdx, threadIdx;
    {source}
    extern "C" void launch(unsigned blocks, unsigned threads, const Piece* table, i64 count) {{
      for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {name}(table, count);
    }}
    """
    launch = library(harness, "libkernel.so").launch
    launch.argtypes = [ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p, ctypes.c_longlong]
    return launch
