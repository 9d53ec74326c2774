"""Peers that come with torch: send and recv on Gloo or NCCL, and a plain copy."""

import contextlib
import ctypes
import os
import socket
from collections.abc import AsyncIterator

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from .end import End, Move, Prepare, Tensors
from .ours import let_nccl_share_a_gpu


@contextlib.asynccontextmanager
async def send_recv(end: End) -> AsyncIterator[Prepare]:
    """One blocking call for each tensor, straight on the process group."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if end.device.type == "cuda":
        let_nccl_share_a_gpu(end)
    if end.sending:
        listener = socket.create_server(("127.0.0.1", 0))  # The store's own would be on every interface.
        port = listener.getsockname()[1]
        store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        end.swap(b"%d" % port)
    else:
        store = TCPStore("127.0.0.1", int(end.swap()))
    rank = 0 if end.sending else 1
    dist.init_process_group(
        "nccl" if end.device.type == "cuda" else "gloo", store=store, rank=rank, world_size=2
    )
    group = dist.distributed_c10d._get_default_group()
    call = group.send if end.sending else group.recv

    def prepare(tensors: Tensors) -> Move:
        async def move() -> None:
            for tensor in tensors:
                call([tensor], 1 - rank, 0).wait()

        return move

    yield prepare
    dist.destroy_process_group()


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
