"""The backends that the conformance suite runs on. A new backend adds a line to CASES."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pytest

from tests.gpu import hardware, standins


@dataclass(frozen=True)
class Case:
    name: str
    """The test id. Up to its first hyphen, it is the backend's name."""
    device: str = "cpu"
    env: Mapping[str, str] = field(default_factory=dict)
    marks: Sequence = ()
    setup: Callable[[], None] | None = None
    """A module-level function, run in each process before its first call into transport."""
    tls: bool = False

    @property
    def backend(self):
        return self.name.partition("-")[0]


SMALL_CHUNKS = {"RL_BRIDGE_CUDA_CHUNK_MIB": "2"}  # so that messages span several
# UCX's default hooks on mmap spin for 0.4 s in every process. They only serve RDMA's cache of registrations.
QUICK_UCX = {"UCX_MEM_MMAP_HOOK_MODE": "reloc"}
CASES = [
    Case("shm"),
    Case("tcp"),
    Case("tcp-tls", tls=True),
    Case("nixl", env={"UCX_TLS": "tcp", **QUICK_UCX}),
    Case("nixl-cuda", device="cuda", marks=[pytest.mark.gpu], setup=hardware.one_gpu),
    Case("ucx-shm", env={"UCX_TLS": "all", **QUICK_UCX}),
    Case("ucx"),
    Case("ucx-cuda", device="cuda", marks=[pytest.mark.gpu]),
    Case("nccl-standin", env=SMALL_CHUNKS, setup=standins.install),
    Case("cuda_ipc-standin", env=SMALL_CHUNKS, setup=standins.install),
    Case("nccl", device="cuda", env=SMALL_CHUNKS, marks=[pytest.mark.gpu], setup=hardware.nccl_host),
    Case("cuda_ipc", device="cuda", env=SMALL_CHUNKS, marks=[pytest.mark.gpu], setup=hardware.one_gpu),
]
