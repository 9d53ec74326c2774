"""Large messages that `shm` reads in place, and its way back to the ring."""

import contextlib
import errno
import logging
import threading

import anyio
import pytest
import torch

import transport
from tests.transport import samples
from tests.transport.local import MIB, channel, full
from transport._runtime import inject

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def _on_each_read(action):
    with inject("shm.read_in_place", action):
        yield


def _message(seed):
    return {f"t{i}": samples.noise(size, seed + i) for i, size in enumerate([3, 9 * MIB + 1, 0, 70, 8 * MIB])}


async def _move(sender, receiver, sent, into=None):
    async with anyio.create_task_group() as group:
        group.start_soon(sender.send, sent)
        samples.assert_same((await receiver.recv(into)).tensors, sent)


async def test_in_place_between_ring_messages_and_into_strides():
    reads = []
    async with channel(backend="shm") as ends, _on_each_read(reads.append):
        for seed, into in enumerate([None, {"t4": full(16 * MIB, 0)[::2]}]):
            await _move(*ends, {"small": samples.noise(5 * MIB, seed)})
            assert not reads
            await _move(*ends, _message(seed), into)
            assert len(reads) == 9
            reads.clear()


async def test_a_refusal_half_way_falls_back_for_good(caplog):
    def refuse(offset):
        if offset > 10 * MIB:
            raise OSError(errno.EPERM, "Operation not permitted")

    caplog.set_level(logging.INFO, "transport")
    async with channel(backend="shm") as ends, _on_each_read(refuse):
        await _move(*ends, _message(0))
        await _move(*ends, _message(10))
    assert caplog.text.count("cannot be read in place ([Errno 1] Operation not permitted)") == 1


async def test_what_is_read_after_a_cancelled_send_is_never_delivered():
    def hold_the_last_read(offset):
        if offset == 16 * MIB:
            reached.set()
            changed.wait(30)

    reached, changed, source = threading.Event(), threading.Event(), full(18 * MIB, 1)
    with pytest.raises(transport.PeerLost):  # noqa: PT012
        async with channel(backend="shm") as (sender, receiver), _on_each_read(hold_the_last_read):
            async with anyio.create_task_group() as group:
                group.start_soon(sender.send, {"w": source})
                assert await anyio.to_thread.run_sync(reached.wait, 30)
                group.cancel_scope.cancel()
            source.fill_(2)
            changed.set()
            with pytest.raises(transport.PeerLost):
                await receiver.recv(into={"w": torch.empty_like(source)})
