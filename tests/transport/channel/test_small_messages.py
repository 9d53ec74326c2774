"""Messages that move on the caller's thread, and the blocking API."""

import contextlib
import functools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import torch

import transport
from tests.fault_points import once
from tests.procs import until
from tests.transport import samples
from tests.transport.local import MIB, channel, full
from tests.transport.wires import proxy
from transport._runtime import IoThread

pytestmark = pytest.mark.anyio
both_backends = pytest.mark.parametrize("backend", ["shm", "tcp"])


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@contextlib.contextmanager
def _engine_stopped():
    engine, stopped, go = IoThread.acquire(), threading.Event(), threading.Event()
    engine.soon(lambda: (stopped.set(), go.wait()))
    stopped.wait()
    try:
        yield
    finally:
        go.set()
        engine.release()


@both_backends
async def test_they_need_no_other_thread(backend):
    async with channel(backend=backend) as (sender, receiver):
        with _engine_stopped():
            for step in range(100):
                await sender.send({"w": full(4096, step), "strided": full(8, step)[::2]}, step)
                message = await receiver.recv({"w": full(4096, 255)} if step % 2 else None, timeout=5)
                assert message.meta == step
                samples.assert_same(message.tensors, {"w": full(4096, step), "strided": full(4, step)})


@both_backends
async def test_a_message_cancelled_half_way_at_both_ends_arrives_as_it_was_sent(backend):
    size = {"shm": 15 * MIB, "tcp": 4 * MIB}[backend]  # more than the lane holds
    source, target = samples.noise(size, 1), full(size, 0)
    async with channel(backend=backend) as (sender, receiver):
        async with anyio.create_task_group() as group:
            with _engine_stopped():
                await sender.send({"w": source}, timeout=0)
                source.zero_()
                group.start_soon(receiver.recv, {"w": target})
                await anyio.wait_all_tasks_blocked()
                group.cancel_scope.cancel()
        assert target[:100].any()
        target.zero_()
        assert torch.equal((await receiver.recv()).tensors["w"], samples.noise(size, 1))
        assert not target.any()


@both_backends
async def test_they_arrive_while_the_loop_is_blocked_and_concurrent_sends_keep_their_order(backend):
    sizes = [3 * MIB, 1, 3 * MIB, 17 * MIB, 5, 3 * MIB, 0, 100]
    async with channel(backend=backend) as (sender, receiver), anyio.create_task_group() as group:
        started = []

        async def send(size):
            started.append(size)
            await sender.send({"w": full(size, len(started))})

        for size in sizes:
            group.start_soon(send, size)
        while len(started) < len(sizes):
            await anyio.lowlevel.checkpoint()
        until(lambda: receiver.statistics().pending == len(sizes) and not sender.statistics().pending)
        for number, size in enumerate(started, 1):
            assert torch.equal((await receiver.recv()).tensors["w"], full(size, number))


async def test_calls_that_never_wait_are_cancelled_and_let_other_tasks_run():
    async def cancel():
        group.cancel_scope.cancel()

    async with channel() as (sender, receiver):
        async with anyio.create_task_group() as group:
            group.start_soon(cancel)
            for step in range(1000):
                await sender.send({}, step)
        sent = sender.statistics().messages
        assert 0 < sent < 300
        with anyio.CancelScope() as scope:
            scope.cancel()
            await receiver.recv()
        assert [(await receiver.recv()).meta for _ in range(sent)] == list(range(sent))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_names_travel_once_until_too_many_other_shapes_have_come_between():
    seen, name = bytearray(), "a name to look for"

    def watch(_, data):
        seen.extend(data)
        return data

    async with (
        transport.listen() as listener,
        proxy(listener.address, watch) as front,
        transport.connect(front, backend="tcp") as sender,
        await listener.accept() as receiver,
    ):
        for sizes, announced in [([1, 2] * 50, 2), (range(3, 103), 102), ([1, 102], 103)]:
            for size in sizes:
                await sender.send({name: full(size, size)})
                assert torch.equal((await receiver.recv()).tensors[name], full(size, size))
            assert seen.count(name.encode()) == announced


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_flush_ends_when_a_recv_that_fails_has_read_the_last_message():
    async with channel() as (sender, receiver), anyio.create_task_group() as group:
        for _ in range(10):  # the engine, which leaves the lane to a busy caller, may still get there first
            await sender.send({"w": full(1, 1)})
            await sender.send({"w": full(1, 1)})
            await receiver.recv()
            group.start_soon(functools.partial(sender.flush, timeout=10))
            await anyio.sleep(0.002)
            with pytest.raises(ValueError, match="still next"):
                await receiver.recv({"w": full(2, 0)})
            until(lambda: not sender.statistics().pending, timeout=5)
            await receiver.recv()


@both_backends
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_many_tiny_tensors_arrive_on_either_side_of_the_lanes_limits(backend):
    async with channel(backend=backend) as (sender, receiver), anyio.create_task_group() as group:
        for count, size in [(2500, 16 << 10), (17_000, 0), (17_000, 3)]:
            rows = samples.noise(count * size + 1, count)[1:].view(count, size)
            group.start_soon(sender.send, {str(index): row for index, row in enumerate(rows)})
            assert torch.equal(torch.stack(list((await receiver.recv()).tensors.values())), rows)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_tensor_received_in_inference_mode_is_an_ordinary_one():
    async with channel() as (sender, receiver):
        with _engine_stopped(), torch.inference_mode():
            await sender.send({"w": torch.ones(2)})
            assert not (await receiver.recv()).tensors["w"].is_inference()


@contextlib.contextmanager
def _blocking_channel(**options):
    with (
        transport.blocking.listen() as listener,
        contextlib.ExitStack() as outer,
        transport.blocking.connect(listener.address, **options) as sender,
    ):
        yield sender, outer.enter_context(listener.accept(timeout=10))


@both_backends
def test_blocking_threads_share_both_ends_and_lose_nothing(backend):
    def size(step):
        return {7: 3 * MIB, 50: 33 * MIB}.get(step % 100, step)

    def send(thread):
        for step in range(200):
            sender.send({"w": full(size(step), thread)}, [thread, step])

    def receive(_):
        messages = ((receiver.recv(timeout=60)) for _ in range(200))
        return [(*m.meta, torch.equal(m.tensors["w"], full(size(m.meta[1]), m.meta[0]))) for m in messages]

    with _blocking_channel(backend=backend) as (sender, receiver), ThreadPoolExecutor(4) as pool:
        assert sender.backend == receiver.backend == backend
        sending, parts = pool.map(send, range(2)), list(pool.map(receive, range(2)))
        list(sending)
    assert sorted(parts[0] + parts[1]) == [(thread, step, True) for thread in range(2) for step in range(200)]
    for part in parts:
        assert sorted(part, key=lambda got: got[0]) == sorted(part)


def test_blocking_iteration_ends_with_the_sender_and_an_error_does_not_pass_for_an_end():
    with transport.blocking.listen() as listener:
        with transport.blocking.connect(listener.address) as sender:
            sender.send({}, "only")
        with listener.accept() as receiver:
            assert [message.meta for message in receiver] == ["only"]
        with pytest.raises(KeyError), transport.blocking.connect(listener.address):
            raise KeyError
        with listener.accept() as receiver, pytest.raises(transport.PeerLost):
            next(receiver)
        with pytest.raises(TimeoutError):
            listener.accept(timeout=0.01)


def _interrupt_calls(parent):
    def press():
        until(lambda: signal.getsignal(signal.SIGINT) is not signal.default_int_handler)  # the call has begun
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with _blocking_channel() as (sender, receiver):
        for call in (receiver.recv, lambda: sender.send({"w": full(1, 1).expand(64 * MIB)})):
            threading.Timer(0.05, press).start()
            start = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                call()
            assert time.monotonic() - start < 20
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        sender.send({}, "next")
        return receiver.recv().meta


def test_ctrl_c_cancels_a_blocking_call_and_leaves_the_channel_usable(spawn):
    assert spawn(_interrupt_calls).recv() == "next"


def _interrupt_calls_that_have_just_ended(parent):
    def press_next():
        once("call.sent", lambda: (signal.raise_signal(signal.SIGINT), time.sleep(0.1)))
        return pytest.raises(KeyboardInterrupt)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with transport.blocking.listen() as listener, transport.blocking.connect(listener.address) as sender:
        sender.send({"w": full(MIB, 7)}, "kept")
        sender.flush()
        with press_next():
            listener.accept()
        with listener.accept(timeout=5) as receiver:
            with press_next():
                receiver.recv({"w": full(MIB, 0)})  # a worker copies it
            return receiver.recv(timeout=5).meta


def test_ctrl_c_before_a_call_ends_loses_neither_a_sender_nor_a_message(spawn):
    assert spawn(_interrupt_calls_that_have_just_ended).recv() == "kept"


def _interrupt_after_a_handler(parent):
    handled = threading.Event()

    def press():
        until(lambda: signal.getsignal(signal.SIGINT) is not signal.default_int_handler)  # the call has begun
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        handled.wait()
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def handler(*_):
        with contextlib.suppress(TimeoutError):
            other.recv(timeout=0.01)
        handled.set()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, handler)
    with _blocking_channel() as (_, receiver), _blocking_channel() as (_, other):
        threading.Timer(0.05, press).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            receiver.recv(timeout=10)
        return time.monotonic() - start < 10


def test_ctrl_c_still_ends_a_wait_during_which_a_signal_handler_has_made_a_call(spawn):
    assert spawn(_interrupt_after_a_handler).recv()
