"""The API on both event loops: cancellation, closing, arrays and bad arguments."""

import asyncio
import itertools
import random
import time

import anyio
import numpy as np
import pytest
import torch

import transport
from tests.etcd import free_address
from tests.procs import until
from tests.transport.local import MIB, channel, full
from transport._runtime.tensors import as_tensor

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def _send_numbered(sender, count, size):
    for step in range(count):
        await sender.send({"w": full(size, step)}, meta=step)
        await anyio.sleep(0.001)


@pytest.mark.parametrize("size", [100, 3 * MIB])
async def test_no_message_is_lost_to_cancelled_calls(size):
    rng, got, abandoned = random.Random(0), [], []
    async with channel() as (sender, receiver), anyio.create_task_group() as group:
        while len(got) < 40:
            target = full(size, 255)
            with anyio.move_on_after(rng.random() * 0.002) as scope:
                got.append((await receiver.recv(into={"w": target})).meta)
                assert torch.equal(target, full(size, got[-1]))
            if scope.cancelled_caught:
                if not abandoned:  # only now, or a quick sender might never let a call wait
                    group.start_soon(_send_numbered, sender, 40, size)
                abandoned = [*abandoned[-9:], target.fill_(254)]
    assert got == list(range(40))
    assert all(torch.equal(target, full(size, 254)) for target in abandoned)


async def test_several_tasks_that_keep_being_cancelled_share_the_messages():
    rng, got = random.Random(0), []

    async def take():
        target = full(MIB, 0)
        while len(got) < 100:
            with anyio.move_on_after(rng.random() * 0.004):
                got.append((await receiver.recv(into={"w": target})).meta)
                assert torch.equal(target, full(MIB, got[-1]))

    async with channel() as (sender, receiver), anyio.create_task_group() as group:
        group.start_soon(_send_numbered, sender, 100, MIB)
        for _ in range(3):
            group.start_soon(take)
    assert sorted(got) == list(range(100))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("cancels", [1, 5])
async def test_asyncio_cancels_a_call_whose_result_is_ready(cancels):
    target = full(MIB, 0)
    async with channel() as (sender, receiver):
        task = asyncio.create_task(receiver.recv(into={"w": target}))
        await asyncio.sleep(0)
        await sender.send({"w": full(MIB, 1)}, meta="kept", timeout=0)
        until(lambda: target[-1])  # blocks this loop, so the task cannot return
        time.sleep(0.05)
        for _ in range(cancels):
            task.cancel()
            await asyncio.sleep(0)
        with pytest.raises(asyncio.CancelledError):
            await task
        target.zero_()
        message = await asyncio.wait_for(receiver.recv(), 10)
        assert (message.meta, message.tensors["w"].min(), target.max()) == ("kept", 1, 0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.recv(), 0.01)


async def test_deadlines_name_the_peer_and_leave_the_channel_usable():
    async with channel() as (sender, receiver):
        with pytest.raises(TimeoutError, match=r"no message from the peer at 127\.0\.0\.1"):
            await receiver.recv(timeout=0.01)
        with pytest.raises(TimeoutError, match=r"the receiver at 127\.0\.0\.1.* has not taken"):
            await sender.send({"w": full(1, 1).expand(64 * MIB)}, timeout=0.01)
        await sender.send({}, meta="next")
        assert (await receiver.recv()).meta == "next"


async def test_a_cancelled_accept_loses_no_sender():
    async with transport.listen() as listener, transport.connect(listener.address) as sender:
        await sender.send({}, meta=1)
        with anyio.CancelScope() as scope:
            async with anyio.create_task_group() as group:
                group.start_soon(listener.accept)
                scope.cancel()
        async with await listener.accept(timeout=10) as receiver:
            assert (await receiver.recv()).meta == 1
        with pytest.raises(TimeoutError, match="no sender has connected"):
            await listener.accept(timeout=0)


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_blocked_loop_outlasts_the_lease_and_bytes_still_move():
    target = full(40 * MIB, 0)
    async with channel({"lease": 2}, lease=2) as (sender, receiver), anyio.create_task_group() as group:
        group.start_soon(sender.send, {"w": full(40 * MIB, 1)})
        group.start_soon(receiver.recv, {"w": target})
        await anyio.wait_all_tasks_blocked()
        time.sleep(2.2)
        until(lambda: target.min() == 1)
        await sender.send({})
        await sender.flush()


async def test_closing_a_receiver_ends_its_calls_and_tells_the_sender():
    async def waits():
        with pytest.raises(transport.Closed):
            await receiver.recv()

    async with channel() as (sender, receiver):
        async with anyio.create_task_group() as group:
            group.start_soon(waits)
            await anyio.wait_all_tasks_blocked()
            await receiver.aclose()
        await waits()
        with pytest.raises(transport.PeerLost, match="has closed its end"):
            await sender.send({"w": full(1, 1).expand(64 * MIB)})
    with pytest.raises(transport.Closed):
        await sender.send({})


async def test_a_receiver_outlives_its_listener_and_tells_an_error_from_an_end():
    with pytest.raises(KeyError):  # noqa: PT012
        async with transport.listen() as listener, transport.connect(listener.address) as sender:
            receiver = await listener.accept()
            await sender.send({}, meta="last")
            await sender.flush()
            raise KeyError
    with pytest.raises(transport.Closed):
        await listener.accept()
    async with receiver:
        assert (await anext(receiver)).meta == "last"
        with pytest.raises(transport.PeerLost):
            await anext(receiver)


async def test_connect_waits_for_a_late_listener_but_not_forever():
    address = free_address()
    with pytest.raises(transport.PeerLost, match="nothing listens"):
        await transport.connect(address, lease=0.5).__aenter__()
    with pytest.raises(TimeoutError, match=address):
        await transport.connect(address, timeout=0.05).__aenter__()

    async def send():
        async with transport.connect(address, timeout=30) as sender:
            await sender.send({}, meta="early")

    async with anyio.create_task_group() as group:
        group.start_soon(send)
        await anyio.sleep(0.05)
        async with transport.listen(address) as listener, await listener.accept() as receiver:
            assert [message.meta async for message in receiver] == ["early"]


async def test_numpy_arrays_are_used_in_place():
    source, around = np.arange(24, dtype=np.float32).reshape(4, 6).T, np.zeros((6, 8), np.float32)
    assert as_tensor("w", source).data_ptr() == source.ctypes.data
    source.flags.writeable = False
    async with channel() as (sender, receiver):
        await sender.send({"w": source})
        message = await receiver.recv(into={"w": around[:, ::2]})
    assert message.tensors["w"].data_ptr() == around.ctypes.data
    assert np.array_equal(around[:, ::2], source)
    assert not around[:, 1::2].any()


async def test_parameters_inference_tensors_and_lazy_views_move_by_value():
    values = torch.tensor([[1 + 2j, 3 - 4j], [5j, 6]])
    with torch.inference_mode():
        frozen = torch.zeros(2, 2).T
    into = {
        "conj": torch.zeros_like(values).conj(),
        "neg": frozen,
        "grad": torch.nn.Parameter(torch.zeros(2, 2)),
    }
    sent = {"conj": values.conj(), "neg": values.conj().imag, "grad": torch.eye(2, requires_grad=True).T * 2}
    async with channel() as (sender, receiver):
        for waiting in (False, True):  # from the receiver's queue, and straight from the backend
            async with anyio.create_task_group() as group:
                if not waiting:
                    await sender.send(sent)
                    await sender.flush()
                group.start_soon(receiver.recv, into)
                if waiting:
                    await anyio.sleep(0.01)
                    await sender.send(sent)
            with torch.inference_mode():
                for name, tensor in into.items():
                    assert torch.equal(tensor, sent[name])
                    tensor.zero_()


async def test_bad_arguments_are_named_and_cost_no_message():
    read_only = np.zeros(4, np.uint8)
    read_only.flags.writeable = False
    freed = torch.zeros(4)
    freed.untyped_storage().resize_(0)
    async with channel({"max_message_bytes": 100}) as (sender, receiver):
        for tensors, meta, error, text in [
            (torch.zeros(1), None, TypeError, "mapping"),
            ({1: torch.zeros(1)}, None, TypeError, "names must be strings"),
            ({"w": [1.0]}, None, TypeError, "'w' is a list"),
            ({"w": torch.eye(2).to_sparse()}, None, TypeError, "dense"),
            ({"w": torch.zeros(1, device="meta")}, None, TypeError, "dense"),
            ({"w": freed}, None, ValueError, "freed"),
            ({"w": np.zeros(3)[::-1]}, None, ValueError, "negative stride"),
            ({"w": np.array(["a"])}, None, TypeError, "DLPack"),
            ({"w": torch.zeros([1] * 65)}, None, ValueError, "65 dimensions"),
            ({"w": full(101, 0)}, None, ValueError, "max_message_bytes"),
            ({}, object(), TypeError, "meta must be plain data"),
            ({}, bytes(65 * MIB), ValueError, "past the limit"),
        ]:
            with pytest.raises(error, match=text):
                await sender.send(tensors, meta)
        await sender.send({"v": full(1, 1), "w": full(4, 1)})
        untouched = full(1, 0)
        for into, text in [
            ({"w": full(5, 0)}, r"shape \(5,\).*shape \(4,\)"),
            ({"w": torch.zeros(4)}, "float32.*uint8"),
            ({"x": full(4, 0)}, "'x'"),
            ({"w": full(1, 0).expand(4)}, "share memory"),
            ({"w": read_only}, "read-only"),
        ]:
            with pytest.raises(ValueError, match=text):
                await receiver.recv(into={"v": untouched} | into)
        with pytest.raises(TypeError, match="mapping"):
            await receiver.recv(into=untouched)
        with pytest.raises(ValueError, match="timeout"):
            await receiver.recv(timeout=float("nan"))
        assert untouched == 0
        assert (await receiver.recv()).tensors["w"].tolist() == [1] * 4


async def test_bad_options_are_named():
    for opener, (options, error) in itertools.product(
        [transport.listen, transport.connect],
        [
            ({"lease": 0}, ValueError),
            ({"lease": float("inf")}, ValueError),
            ({"token": 3}, TypeError),
            ({"backend": []}, ValueError),
            ({"backend": None}, TypeError),
            ({"backend": "pigeon"}, transport.BackendUnavailable),
            ({"device": "meta"}, ValueError),
        ],
    ):
        with pytest.raises(error, match=next(iter(options))):
            await opener("127.0.0.1:0", **options).__aenter__()
