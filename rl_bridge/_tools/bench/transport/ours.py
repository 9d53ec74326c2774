"""This library, through its public API and with its default settings."""

import contextlib
import functools
from collections.abc import AsyncIterator

import torch

import transport

from ...ranks import set_up_nccl
from .end import End, Prepare, Tensors


@contextlib.asynccontextmanager
async def channel(end: End) -> AsyncIterator[Prepare]:
    def named(tensors: Tensors) -> dict[str, torch.Tensor]:
        return {f"model.layers.{index}.weight": tensor for index, tensor in enumerate(tensors)}

    backend = end.setup.options["backend"]
    if backend == "nccl":
        set_up_nccl(end.rank, 2)
    if end.sending:
        async with transport.connect(end.swap().decode(), backend=backend, device=end.device) as sender:
            yield lambda tensors: functools.partial(sender.send, named(tensors))
    else:
        async with transport.listen(device=end.device) as listener:
            end.swap(listener.address.encode())
            async with await listener.accept() as receiver:
                yield lambda tensors: functools.partial(receiver.recv, into=named(tensors))
