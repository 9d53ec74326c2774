"""Servers and proxies on loopback, which stand in for a wrong peer or a bad network."""

import contextlib

import anyio
import msgspec
import pytest

import transport
from tests.transport.local import MIB, full
from transport._channel import protocol
from transport._link import Link, Service, Settings, sockets, wire
from transport._runtime import IoThread


@contextlib.asynccontextmanager
async def serving(handler):
    server = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with server, anyio.create_task_group() as group:
        group.start_soon(server.serve, handler)
        yield f"127.0.0.1:{server.extra(anyio.abc.SocketAttribute.local_port)}"
        group.cancel_scope.cancel()


async def hung_up(stream):
    with anyio.fail_after(15), contextlib.suppress(anyio.BrokenResourceError):
        async for _ in stream:
            pass


async def raises(error, match, opening):
    with pytest.raises(error, match=match):
        await opening.__aenter__()


@contextlib.asynccontextmanager
async def proxy(address, change):
    """`change(offset, data)` gives what to pass on, of the bytes that travel towards the listener."""

    async def pump(source, sink, change, scope):
        with contextlib.suppress(anyio.BrokenResourceError):
            offset = 0
            async for data in source:
                await sink.send(change(offset, data))
                offset += len(data)
        scope.cancel()

    async def handler(near):
        far = await anyio.connect_tcp(*sockets.parse(address))
        async with near, far, anyio.create_task_group() as group:
            group.start_soon(pump, near, far, change, group.cancel_scope)
            group.start_soon(pump, far, near, lambda _, data: data, group.cancel_scope)

    async with serving(handler) as front:
        yield front


def flip(offset, data):
    if offset <= 500_000 < offset + len(data):
        data = bytearray(data)
        data[500_000 - offset] ^= 4
    return bytes(data)


async def damaged(change, lease, error, match, size=3 * MIB):
    async def send():
        with pytest.raises(transport.PeerLost):
            async with transport.connect(front, backend="tcp") as sender:
                await sender.send({"w": full(size, 1)}, meta="step 3")

    async with (
        transport.listen(lease=lease) as listener,
        proxy(listener.address, change) as front,
        anyio.create_task_group() as group,
    ):
        group.start_soon(send)
        async with await listener.accept() as receiver:
            with pytest.raises(error, match=match):
                await receiver.recv()


def begin(specs, meta, **more):
    """The header of a message that no real sender would make."""
    return wire.frame(protocol.Begin(0, msgspec.msgpack.encode(specs), meta, **more))


@contextlib.asynccontextmanager
async def raw_sender(address):
    """Opens a channel, and yields a function that writes any bytes to its lane, and one for its control connection."""
    settings, engine = Settings.checked("tcp", lease=120), IoThread.acquire()
    link = await engine.call(lambda: Link.dial(address, Service.CHANNEL, settings, "the peer", sending=True))
    pipe = link.pipe

    async def write(data):
        rest = memoryview(data)
        with contextlib.suppress(OSError):
            while rest := rest[pipe.write([rest]) :]:
                await anyio.wait_writable(pipe.fileno())

    try:
        yield write, lambda frame: engine.soon(link.control.post_frame, frame)
    finally:
        await engine.call(link.aclose, shield=True)
        engine.release()
