"""This library, through its public API and with its default settings."""

import contextlib
import os
from collections.abc import AsyncIterator

import torch

import transport

from .end import Absent, End, Move, Prepare, Tensors


def let_nccl_share_a_gpu(end: End) -> None:
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if torch.cuda.device_count() == 1:  # NCCL admits one rank per GPU and host.
        os.environ.update(
            NCCL_HOSTID=f"end-{end.sending}", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_NET="Socket"
        )


@contextlib.asynccontextmanager
async def channel(end: End) -> AsyncIterator[Prepare]:
    def prepare(tensors: Tensors) -> Move:
        named = {f"model.layers.{index}.weight": tensor for index, tensor in enumerate(tensors)}
        return (lambda: sender.send(named)) if end.sending else (lambda: receiver.recv(into=named))

    backend = end.options["backend"]
    if backend == "nccl":
        let_nccl_share_a_gpu(end)
    async with contextlib.AsyncExitStack() as stack:
        try:
            if end.sending:
                opening = transport.connect(end.swap().decode(), backend=backend, device=end.device)
                sender = await stack.enter_async_context(opening)
            else:
                listener = await stack.enter_async_context(transport.listen(device=end.device))
                end.swap(listener.address.encode())
                receiver = await stack.enter_async_context(await listener.accept())
        except transport.BackendUnavailable as error:
            raise Absent(str(error)) from None
        yield prepare
