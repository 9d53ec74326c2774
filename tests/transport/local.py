"""Both ends of a channel in the test's own process."""

import contextlib

import torch

import transport

MIB = 1 << 20


@contextlib.asynccontextmanager
async def channel(listening=None, **connecting):
    async with (
        transport.listen(**listening or {}) as listener,
        contextlib.AsyncExitStack() as outer,
        transport.connect(listener.address, **connecting) as sender,
    ):
        yield sender, await outer.enter_async_context(await listener.accept())


def full(count, value):
    return torch.full((count,), value, dtype=torch.uint8)


async def still_serves(listener, **options):
    async with transport.connect(listener.address, **options) as sender:
        await sender.send({"w": full(3, 7)})
    async with await listener.accept(timeout=10) as receiver:
        assert (await receiver.recv()).tensors["w"].tolist() == [7, 7, 7]
