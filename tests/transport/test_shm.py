"""Large messages that `shm` reads in place, and its way back to the ring."""

import errno
import logging
import threading

import anyio
import pytest
import torch

import transport
from tests.transport.local import MIB, channel, full
from transport.backends._peer_memory import PeerMemory

from . import samples

pytestmark = pytest.mark.anyio


@pytest.fixture
def reads(monkeypatch):
    """The offsets that were read in place. `reads.before(chunk)` runs first."""

    class Reads(list):
        def before(self, chunk):
            pass

    seen, read = Reads(), PeerMemory.read

    def watched(self, chunk, scratch):
        seen.before(chunk)
        read(self, chunk, scratch)
        seen.append(chunk.offset)

    monkeypatch.setattr(PeerMemory, "read", watched)
    return seen


def _message(seed):
    return {f"t{i}": samples.noise(size, seed + i) for i, size in enumerate([3, 9 * MIB + 1, 0, 70, 8 * MIB])}


async def _move(sender, receiver, sent, into=None):
    async with anyio.create_task_group() as group:
        group.start_soon(sender.send, sent)
        samples.assert_same((await receiver.recv(into)).tensors, sent)


async def test_in_place_between_ring_messages_and_into_strides(reads):
    async with channel(backend="shm") as ends:
        for seed, into in enumerate([None, {"t4": full(16 * MIB, 0)[::2]}]):
            await _move(*ends, {"small": samples.noise(5 * MIB, seed)})
            assert not reads
            await _move(*ends, _message(seed), into)
            assert len(reads) == 9
            reads.clear()


async def test_a_refusal_half_way_falls_back_for_good(reads, caplog):
    def refuse(chunk):
        if chunk.offset > 10 * MIB:
            raise OSError(errno.EPERM, "Operation not permitted")

    reads.before = refuse
    caplog.set_level(logging.INFO, "transport")
    async with channel(backend="shm") as ends:
        await _move(*ends, _message(0))
        await _move(*ends, _message(10))
    assert caplog.text.count("cannot be read in place ([Errno 1] Operation not permitted)") == 1


async def test_what_is_read_after_a_cancelled_send_is_never_delivered(reads, monkeypatch):
    changed, source = threading.Event(), full(16 * MIB, 1)
    reads.before = lambda chunk: changed.wait(30)
    with pytest.raises(transport.PeerLost):  # noqa: PT012
        async with channel(backend="shm") as (sender, receiver):
            # As if the news of the cancellation were slow to reach the readers.
            monkeypatch.setattr(type(receiver._end.link.backend), "_aborted", _Never(), raising=False)
            with pytest.raises(TimeoutError):
                await sender.send({"w": source}, timeout=0.05)
            source.fill_(2)
            changed.set()
            with pytest.raises(transport.PeerLost):
                await receiver.recv(into={"w": torch.empty_like(source)})
    assert len(reads) == 8


class _Never:
    def __get__(self, *_):
        return False

    def __set__(self, *_):
        pass
