"""Peers that come with torch: send and recv on Gloo or NCCL, and a plain copy."""

import contextlib
import ctypes
from collections.abc import AsyncIterator

import torch
import torch.distributed as dist

from ...ranks import world
from .end import End, Move, Prepare, Tensors


@contextlib.asynccontextmanager
async def send_recv(end: End) -> AsyncIterator[Prepare]:
    """One blocking call for each tensor, straight on the process group."""

    def prepare(tensors: Tensors) -> Move:
        async def move() -> None:
            for tensor in tensors:
                call([tensor], peer, 0).wait()

        return move

    with world("nccl" if end.device.type == "cuda" else "gloo", end.setup.meeting, end.rank, 2):
        group, peer = dist.distributed_c10d._get_default_group(), 1 - end.rank
        call = group.send if end.sending else group.recv
        yield prepare


@contextlib.asynccontextmanager
async def local_copy(end: End) -> AsyncIterator[Prepare]:
    """No transfer: the receiver copies from a twin of the sender's memory, on one thread."""
    end.leads = not end.sending
    if not end.sending:
        twin = end.source = torch.empty_like(end.memory)

    def prepare(tensors: Tensors) -> Move:
        if end.sending:
            return _nothing
        sources = [twin[t.storage_offset() :][: len(t)] for t in tensors]
        ranges = [(t.data_ptr(), s.data_ptr(), len(t)) for t, s in zip(tensors, sources, strict=True)]

        async def move() -> None:
            if twin.is_cuda:
                torch._foreach_copy_(tensors, sources)
            else:
                for destination, source, size in ranges:
                    ctypes.memmove(destination, source, size)

        return move

    yield prepare


async def _nothing() -> None:
    pass
