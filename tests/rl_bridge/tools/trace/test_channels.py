"""A channel's statistics, and its dumps."""

import anyio
import pytest
import torch

import transport
from tests.rl_bridge.tools.trace.rig import closed, trace

pytestmark = pytest.mark.anyio


def counts(end):
    statistics = end.statistics()
    return statistics.messages, statistics.bytes, statistics.pending


@pytest.mark.parametrize("backend", ["shm", "tcp"])
async def test_statistics_count_what_has_moved(backend):
    messages = [
        {"a": torch.ones(100), "b": torch.ones(7, dtype=torch.int16)},
        {},
        {"c": torch.ones(3, 5).t()},
    ]
    async with (
        transport.listen("127.0.0.1:0") as listener,
        transport.connect(listener.address, backend=backend) as sender,
        await listener.accept() as receiver,
    ):
        assert counts(sender) == counts(receiver) == (0, 0, 0)
        for message in messages:
            await sender.send(message)
        await sender.flush()
        assert (counts(sender), counts(receiver)) == ((3, 474, 0), (3, 474, 3))
        await receiver.recv()
        assert counts(receiver) == (3, 474, 2)
        with pytest.raises(TypeError):
            await sender.send({"a": "no tensor"})
    for end in sender, receiver:
        statistics = end.statistics()
        assert isinstance(statistics, transport.ChannelStatistics)
        assert (statistics.backend, statistics.messages, statistics.bytes) == (backend, 3, 474)
        assert statistics.seconds > 0
    assert listener.address in sender.statistics().peer


def receive(parent):
    async def main():
        async with transport.listen("127.0.0.1:0", lease=60) as listener:
            parent.send(listener.address)
            async with await listener.accept():
                await anyio.sleep_forever()

    anyio.run(main)


async def test_a_frozen_receiver_leaves_messages_pending_and_its_death_is_traced(
    spawn, tmp_path, monkeypatch
):
    child = spawn(receive)
    monkeypatch.setenv("RL_BRIDGE_TRACE_DIR", str(tmp_path))
    address, seen = child.recv(), []

    async def send():
        async with transport.connect(address, backend="tcp", lease=60) as sender:
            await sender.send({"w": torch.ones(4)})
            await sender.flush()
            child.freeze()
            await sender.send({"w": torch.ones(4)})
            seen.append(counts(sender))
            child.kill()

    with pytest.raises(transport.PeerLost):
        await send()
    assert seen == [(2, 32, 1)]
    closed(tmp_path, 1)
    (note,) = trace(tmp_path, "--json")["notes"]
    assert note.startswith("the sender in process")
    assert address in note
