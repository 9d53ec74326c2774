"""What every backend must do, between real processes.

Nothing here assumes that bytes move unless both ends wait in a call.
"""

import contextlib
import os
import signal
import time

import anyio
import pytest
import torch

import transport
from tests.transport import samples
from tests.transport.cases import CASES

MIB = 1 << 20
LARGE = 512 * MIB  # of untouched pages, so it is slow to fill and cheap to abandon
SHORT_LEASE = 2.0
PATIENT = 60.0  # a lease that no test outlasts, so that it cannot be what finds a death


@pytest.fixture(params=[pytest.param(case, id=case.name, marks=case.marks) for case in CASES])
def start(request, spawn):
    """Runs `await function(end, *args)` in a new process."""
    case = request.param
    env = {**case.env, **(request.getfixturevalue("certificates").env if case.tls else {})}
    return lambda function, *args, lease=PATIENT: spawn(_main, case, lease, function, args, env=env)


@pytest.fixture
def pair(start):
    def both(sending, receiving, *args, leases=(PATIENT, PATIENT)):
        sender, receiver = start(sending, *args, lease=leases[0]), start(receiving, *args, lease=leases[1])
        assert sender.recv() == "loaded"
        sender.send(receiver.recv())
        return sender, receiver

    return both


def _main(parent, case, lease, function, args):
    if case.setup:
        case.setup()
    torch.zeros(1, device=case.device)
    return anyio.run(function, End(parent, case, lease), *args)


class End:
    """A child's way to its channel and to the test."""

    def __init__(self, parent, case, lease):
        self.device, self.tell, self._parent = case.device, parent.send, parent
        self.options = {"backend": case.backend, "device": case.device, "lease": lease}

    async def hear(self):
        await anyio.wait_readable(self._parent.fileno())
        return self._parent.recv()

    @contextlib.asynccontextmanager
    async def sender(self):
        self.tell("loaded")
        async with transport.connect(await self.hear(), **self.options) as sender:
            assert sender.backend == self.options["backend"]
            yield sender

    @contextlib.asynccontextmanager
    async def receiver(self):
        async with transport.listen(**self.options) as listener:
            self.tell(listener.address)
            async with await listener.accept() as receiver:
                assert receiver.backend == self.options["backend"]
                yield receiver

    def full(self, count, value):
        return torch.full((count,), value, dtype=torch.uint8, device=self.device)


async def _send_samples(end):
    async with end.sender() as sender:
        for _ in range(2):
            await sender.send(samples.every_dtype(end.device), meta={"step": 3, "tags": ["é", b"\0", None]})
            await sender.send(samples.many_small(end.device))
        await sender.send({})
        await sender.send({"nothing": end.full(0, 0)})
        await sender.send({"host": samples.noise(3 * MIB + 1, 1), "own": end.full(5, 9)})
        for seed in range(4):
            await sender.send({k: t for k, (t, _) in samples.random_layouts(seed, 1, end.device).items()})


async def _check_samples(end):
    dtypes, small = samples.every_dtype("cpu"), samples.many_small("cpu")
    async with end.receiver() as receiver:
        message = await receiver.recv()
        assert message.meta == {"step": 3, "tags": ["é", b"\0", None]}
        assert {t.device.type for t in message.tensors.values()} == {torch.device(end.device).type}
        samples.assert_same(message.tensors, dtypes)
        samples.assert_same((await receiver.recv()).tensors, small)

        into = {name: samples.strided(t.shape, t.dtype, 7, end.device)[0] for name, t in dtypes.items()}
        await receiver.recv(into=into)
        samples.assert_same(into, dtypes)
        into = samples.many_small(end.device, seed=1)
        await receiver.recv(into=into)
        samples.assert_same(into, small)

        assert (await receiver.recv()).tensors == {}
        assert (await receiver.recv()).tensors["nothing"].shape == (0,)
        host = torch.zeros(3 * MIB + 1, dtype=torch.uint8)
        message = await receiver.recv(into={"host": host})
        assert message.tensors["host"] is host
        samples.assert_same(message.tensors, {"host": samples.noise(3 * MIB + 1, 1), "own": end.full(5, 9)})

        for seed in range(4):
            ours = samples.random_layouts(seed, 2, end.device)
            await receiver.recv(into={name: tensor for name, (tensor, _) in ours.items()})
            sent = samples.random_layouts(seed, 1, "cpu")
            for name, (expected, storage) in samples.random_layouts(seed, 2, "cpu").items():
                samples.element_bytes(expected).copy_(samples.element_bytes(sent[name][0]))
                assert torch.equal(ours[name][1].cpu(), storage), name  # the gaps are untouched too
        with pytest.raises(transport.EndOfStream):
            await receiver.recv()


def test_every_dtype_shape_and_stride_arrives_bit_for_bit(pair):
    sender, receiver = pair(_send_samples, _check_samples)
    receiver.recv()
    sender.recv()


SIZES = [1, 5 * MIB + 3, 4096, 40 * MIB + 1, MIB, 17] + [100 * step + 1 for step in range(100)]


async def _send_from_one_buffer(end):
    buffer = end.full(max(SIZES), 0)
    async with end.sender() as sender:
        for step, size in enumerate(SIZES):
            await sender.send({"w": buffer[:size].fill_(step)}, meta=step)
            buffer[:size] = 255


def _summary(message):
    tensor = message.tensors["w"]
    return message.meta, len(tensor), int(tensor.min()), int(tensor.max())


async def _summarise_all(end):
    async with end.receiver() as receiver:
        return [_summary(message) async for message in receiver]


def test_order_reuse_after_send_and_a_clean_close_that_loses_nothing(pair):
    sender, receiver = pair(_send_from_one_buffer, _summarise_all)
    assert receiver.recv() == [(step, size, step, step) for step, size in enumerate(SIZES)]
    sender.recv()
    assert (sender.join(), receiver.join()) == (0, 0)


async def _send_and_count(end, count):
    sent = 0

    async def report():
        await end.hear()
        await anyio.sleep(0.5)
        end.tell(sent)

    async with end.sender() as sender, anyio.create_task_group() as group:
        group.start_soon(report)
        for step in range(count):
            await sender.send({"w": end.full(4 * MIB, step)}, meta=step)
            sent += 1


async def _summarise_later(end, count):
    async with end.receiver() as receiver:
        await end.hear()
        return [_summary(message) async for message in receiver]


def test_a_receiver_that_does_not_read_holds_the_sender_back(pair):
    sender, receiver = pair(_send_and_count, _summarise_later, 16)
    assert sender.ask("count") <= 8  # the window is 32 MiB
    assert receiver.ask("read") == [(step, 4 * MIB, step, step) for step in range(16)]
    sender.recv()


async def _flush_and_die(end):
    async with end.sender() as sender:
        end.tell("open")
        await end.hear()
        for step in range(3):
            await sender.send({"w": end.full(1000, step)}, meta=step)
        await sender.flush()
        end.tell("flushed")
        os.kill(os.getpid(), signal.SIGKILL)


async def _take_three_then_lose(end):
    async with end.receiver() as receiver:
        got = [_summary(await receiver.recv()) for _ in range(3)]
        with pytest.raises(transport.PeerLost):
            await receiver.recv()
        return got


def test_flush_returns_only_when_the_receiver_has_everything(pair):
    sender, receiver = pair(_flush_and_die, _take_three_then_lose)
    assert sender.recv() == "open"
    receiver.freeze()
    with pytest.raises(TimeoutError):
        sender.ask("send", timeout=0.3)
    receiver.thaw()
    assert sender.recv() == "flushed"
    assert receiver.recv() == [(step, 1000, step, step) for step in range(3)]


async def _flood(end):
    """Returns when the loss was raised. Each message is all ones."""
    with pytest.raises(transport.PeerLost):  # noqa: PT012
        async with end.sender() as sender:
            try:
                while True:
                    await sender.send({"w": end.full(1, 1).expand(LARGE)})
            finally:
                raised = time.monotonic()
    return raised


def _target(end):
    target = torch.empty(LARGE, dtype=torch.uint8, device=end.device)
    target[0] = 0
    return target


async def _first_byte(target):
    while not target[0]:
        await anyio.sleep(0.001)


async def _signal_in_mid_transfer(end):
    target = _target(end)

    async def strike():
        await _first_byte(target)
        end.tell(time.monotonic())
        os.kill(victim, number)

    async with end.receiver() as receiver, anyio.create_task_group() as group:
        victim, number = await end.hear()
        group.start_soon(strike)
        with pytest.raises(transport.PeerLost):  # noqa: PT012
            while True:
                await receiver.recv(into={"w": target})
        return time.monotonic()


@pytest.mark.parametrize("side", ["sender", "receiver"])
@pytest.mark.parametrize(("number", "lease"), [(signal.SIGKILL, PATIENT), (signal.SIGSTOP, SHORT_LEASE)])
def test_a_peer_killed_or_frozen_in_mid_transfer_is_lost(pair, side, number, lease):
    leases = (PATIENT, lease) if side == "sender" else (lease, PATIENT)  # the survivor's finds the silence
    sender, receiver = pair(_flood, _signal_in_mid_transfer, leases=leases)
    victim, survivor = (sender, receiver) if side == "sender" else (receiver, sender)
    struck = receiver.ask((victim.pid, number))
    assert survivor.recv(timeout=30) - struck < SHORT_LEASE + 3  # with room for a busy machine
    assert survivor.join() == 0


async def _send_one_large(end, stalled):
    with contextlib.suppress(transport.PeerLost):
        async with end.sender() as sender:
            await sender.send({"w": end.full(1, 1).expand(LARGE if stalled else LARGE // 8)})
            await sender.send({}, meta="next")


async def _cancel_in_mid_transfer(end, stalled):
    target = _target(end)[: LARGE if stalled else LARGE // 8]
    async with end.receiver() as receiver:
        sender, thaw = await end.hear(), contextlib.ExitStack()  # one that was not stopped may have exited
        async with anyio.create_task_group() as group:

            async def cancel():
                await _first_byte(target)
                await anyio.lowlevel.checkpoint_if_cancelled()
                if stalled:
                    os.kill(sender, signal.SIGSTOP)
                    thaw.callback(os.kill, sender, signal.SIGCONT)
                group.cancel_scope.cancel()

            group.start_soon(cancel)
            await receiver.recv(into={"w": target})
            group.cancel_scope.cancel()
            thaw.close()
            return "the transfer outran the cancellation"
        probes = target[:: 1 << 16].zero_()
        thaw.close()
        with contextlib.suppress(transport.PeerLost):  # a message cut short ends the channel; none is skipped
            assert _summary(await receiver.recv()) == ({}, len(target), 1, 1)
            assert (await receiver.recv()).meta == "next"
        await anyio.sleep(0.3)
        return int(probes.count_nonzero())


@pytest.mark.parametrize("stalled", [False, True], ids=["moving", "stalled"])
def test_a_cancelled_recv_writes_nothing_afterwards(pair, stalled):
    for _ in range(5):  # a GPU can finish before the first byte is noticed
        sender, receiver = pair(_send_one_large, _cancel_in_mid_transfer, stalled)
        written = receiver.ask(sender.pid)
        sender.recv()
        if not isinstance(written, str):
            break
    assert written == 0
    assert (sender.join(), receiver.join()) == (0, 0)


async def _send_to_both(end, number):
    end.tell("loaded")
    addresses = await end.hear()
    async with contextlib.AsyncExitStack() as stack, anyio.create_task_group() as group:
        for address in addresses:
            sender = await stack.enter_async_context(transport.connect(address, **end.options))
            group.start_soon(sender.send, {"w": end.full(9 * MIB, number)}, number)


async def _receive_from_both(end):
    got = []

    async def drain(receiver):
        async with receiver:
            got.extend([_summary(message) async for message in receiver])

    async with transport.listen(**end.options) as listener, anyio.create_task_group() as group:
        end.tell(listener.address)
        for _ in range(2):
            group.start_soon(drain, await listener.accept())
    return sorted(got)


def test_two_senders_and_two_receivers_connect_in_opposite_orders(start):
    receivers = [start(_receive_from_both) for _ in range(2)]
    senders = [start(_send_to_both, number) for number in (1, 2)]
    addresses = [receiver.recv() for receiver in receivers]
    assert [sender.recv() for sender in senders] == ["loaded"] * 2
    senders[0].send(addresses)
    senders[1].send(addresses[::-1])
    for receiver in receivers:
        assert receiver.recv() == [(number, 9 * MIB, number, number) for number in (1, 2)]
    for sender in senders:
        sender.recv()
