"""Wrong peers and damaged bytes, on loopback listeners that each test opens."""

import contextlib
import pickle
import socket
import struct
import tracemalloc

import anyio
import pytest

import transport
from tests.transport.local import MIB, still_serves
from tests.transport.wires import begin, damaged, flip, hung_up, raises, raw_sender, serving
from transport._link import server as _server
from transport._link import sockets, wire
from transport._runtime.io_thread import IoThread

pytestmark = pytest.mark.anyio


async def test_tokens(monkeypatch, caplog):
    async with transport.listen(token="right") as listener:
        for token in ("wrong", None):
            await raises(
                transport.AuthError, "tokens differ", transport.connect(listener.address, token=token)
            )
        monkeypatch.setenv("RL_BRIDGE_TOKEN", "right")
        await still_serves(listener, backend="tcp")
    assert "refused 127.0.0.1" in caplog.text


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "192.0.2.1:0"])
@pytest.mark.parametrize("token", [None, ""])
async def test_an_open_address_without_a_token_is_refused_before_binding(address, token, monkeypatch):
    bound = []

    def bind(*args, **options):
        bound.append(args)
        raise OSError("this test binds nothing")

    monkeypatch.delenv("RL_BRIDGE_TOKEN", raising=False)
    monkeypatch.setattr(socket.socket, "bind", bind)
    await raises(transport.AuthError, "RL_BRIDGE_TOKEN", transport.listen(address, token=token))
    assert not bound


async def test_a_port_in_use_is_named():
    async with transport.listen() as listener:
        await raises(OSError, f"cannot listen on {listener.address}", transport.listen(listener.address))


@pytest.mark.parametrize(
    ("answer", "error", "match"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", transport.ProtocolError, "does not speak"),
        (b"RLBR\0\x63" + bytes(32), transport.ProtocolError, "version 99 .* same rl-bridge release"),
        (b"", transport.PeerLost, "no answer within 0.3 s"),
    ],
)
async def test_a_server_of_another_kind_is_named(answer, error, match):
    async def handler(stream):
        async with stream:
            await stream.send(answer)
            await hung_up(stream)

    async with serving(handler) as address:
        await raises(error, f"{address}.*{match}", transport.connect(address, lease=5 if answer else 0.3))


async def test_another_service_is_named():
    engine, server = IoThread.acquire(), _server.Server(b"", 5, {})
    try:
        await engine.call(lambda: server.open("127.0.0.1:0"))
        await raises(transport.ProtocolError, "not an rl-bridge channel", transport.connect(server.address))
    finally:
        await engine.call(server.aclose)
        engine.release()


@pytest.mark.parametrize("admitted", [False, True], ids=["before-the-handshake", "after-it"])
@pytest.mark.parametrize(
    "garbage",
    [pickle.dumps({"w": [1.0]}), b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 8, b"RLB", struct.pack("!I", 60 * MIB)],
    ids=["pickle", "http", "absurd-length", "cut-off", "large-length"],
)
async def test_garbage_is_refused_quickly_and_cheaply(garbage, admitted):
    async with transport.listen(lease=30) as listener:
        if admitted:
            sock = await sockets.dial(listener.address, wire.Service.CHANNEL, b"", 5, "the listener")
        else:
            sock = socket.create_connection(sockets.parse(listener.address))
        tracemalloc.start()
        try:
            async with await anyio.abc.SocketStream.from_socket(sock) as stream:
                await stream.send(garbage)
                if len(garbage) <= 4:
                    await stream.send_eof()
                await hung_up(stream)
            assert tracemalloc.get_traced_memory()[1] < 4 * MIB
        finally:
            tracemalloc.stop()
        await still_serves(listener)


async def test_silent_connections_keep_nobody_out(monkeypatch):
    monkeypatch.setattr(_server, "MAX_HANDSHAKES", 4)
    async with transport.listen(lease=30) as listener, contextlib.AsyncExitStack() as stack:
        host, port = sockets.parse(listener.address)
        silent = [await stack.enter_async_context(await anyio.connect_tcp(host, port)) for _ in range(8)]
        await still_serves(listener)
        await hung_up(silent[0])


@pytest.mark.parametrize(
    ("shape", "meta", "match"),
    [
        ((1 << 40, 1 << 40), b"\xc0", "past the limit"),
        ((1 << 30,), b"\xc0", "no credit"),
        ((), b"\xc1", "malformed"),
    ],
)
async def test_a_sender_that_breaks_the_rules_is_dropped_before_any_allocation(shape, meta, match):
    async with transport.listen() as listener:
        async with raw_sender(listener.address) as (write, _), await listener.accept() as receiver:
            await write(begin([("w", "uint8", shape)], meta))
            with pytest.raises(transport.ProtocolError, match=match):
                await receiver.recv()
        await still_serves(listener)


@pytest.mark.parametrize(
    ("change", "lease", "error", "match"),
    [
        (flip, 5, transport.ProtocolError, "checksum of (a message|the chunk at byte)"),
        (lambda _, data: data.replace(b"step 3", b"step 2"), 5, transport.ProtocolError, "control message"),
        (lambda offset, data: data[: max(0, 500_000 - offset)], 1, transport.PeerLost, "moved nothing"),
    ],
    ids=["flipped-bit", "changed-meta", "swallowed-bytes"],
)
@pytest.mark.parametrize("size", [MIB, 5 * MIB], ids=["lane", "backend"])
async def test_damage_on_the_way_is_never_delivered(change, lease, error, match, size):
    await damaged(change, lease, error, match, size)
