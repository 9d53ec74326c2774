"""The limits in docs/security.md, against a process that has little memory to spare and must go on serving."""

import contextlib
import resource
import socket
import ssl
import struct
import sys
import zlib

import anyio
import anyio.abc
import msgspec
import psutil
import pytest
import torch
import zstandard

import transport
from resilience import LayoutError
from resilience._layout.layout import Entry, ShardLayout
from resilience._membership.store.etcd import gateway
from resilience._transfer import delta
from tests.fault_points import tune
from tests.transport.local import MIB, full
from tests.transport.wires import begin, raw_sender
from transport._channel import listener as listening
from transport._channel import protocol
from transport._link import connection as _connection
from transport._link import server as _server
from transport._link import sockets, wire
from transport._runtime.io_thread import IoThread

pytestmark = pytest.mark.anyio
SPARE = 256 * MIB  # thread stacks count too


def _cap():
    limit = psutil.Process().memory_info().data + SPARE
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with pytest.raises(MemoryError):
        bytes(2 * SPARE)


def _descriptors():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _listen(parent, recursion_limit=1000, handshake_seconds=120, lease=120):
    """Tells how each channel went. With this lease, a refusal that comes is not one of a timeout."""

    async def main():
        async with transport.listen(lease=lease, max_message_bytes=1 << 40) as listener:
            parent.send(listener.address)
            while True:
                async with await listener.accept() as receiver:
                    try:
                        parent.send((await receiver.recv()).tensors["w"].tolist())
                    except transport.TransportError as error:
                        parent.send(error)

    tune(_server, "HANDSHAKE_SECONDS", handshake_seconds)
    sys.setrecursionlimit(recursion_limit)
    _descriptors()
    _cap()
    anyio.run(main)


@pytest.fixture(params=["plain", "tls"])
def env(request, certificates, monkeypatch):
    env = {"RL_BRIDGE_TCP_STREAMS": "1", **(certificates.env if request.param == "tls" else {})}
    for pair in env.items():
        monkeypatch.setenv(*pair)
    return env


async def _serves(listener, address):
    async with transport.connect(address, backend="tcp", lease=120) as sender:
        await sender.send({"w": full(2, 7)})
        assert listener.recv() == [7, 7]


def _header(size):
    return struct.pack("!III", size, zlib.crc32(struct.pack("!I", size)), 0)


def _array(count, item):
    return b"\xdd" + struct.pack("!I", count) + item * count


def _nested(depth):
    return b"\x91" * depth + b"\0"


class _Unknown(msgspec.Struct, tag="Bye"):
    extra: msgspec.Raw


async def _refuses(listener, address, frame, match, control=False):
    async with raw_sender(address) as (write, post):
        post(frame) if control else await write(frame)
        error = listener.recv()
        with pytest.raises(transport.ProtocolError, match=match):
            raise error


async def test_frames_and_messages_past_a_limit(spawn, env):
    listener = spawn(_listen, env=env)
    address, spec = listener.recv(), msgspec.msgpack.encode(("", "bool", ()))
    for specs, meta, match in [
        (msgspec.Raw(_array(protocol.MAX_TENSORS + 1, spec)), b"\0", "length <= 1048576"),
        ([("w", "uint8", (1,) * 65)], b"\0", "length <= 64"),
        ([("w", "uint8", (1 << 41,))], b"\0", "past the limit"),
        ([("w", "uint8", (1 << 39,))], b"\0", "no credit"),
        ([], _nested(MIB), "nested too deeply"),
        ([], b"\xdd\xff\xff\xff\xff", "malformed"),
        ([], _array(8 * MIB, b"\x80"), "more than this process has memory for"),
    ]:
        await _refuses(listener, address, begin(specs, meta), match)
    for control in (False, True):
        await _refuses(listener, address, _header(wire.MAX_FRAME + 1), "past the limit of 67108864", control)
    await _refuses(listener, address, begin([("w", "uint8", (5 * MIB,))], b"\0", inline=True), "of 4194304")
    await _refuses(listener, address, wire.frame(protocol.Begin(7, b"", b"\0")), "had not sent")
    await _serves(listener, address)


async def test_nesting_is_bounded_in_a_program_that_has_lifted_the_recursion_limit(spawn):
    listener = spawn(_listen, 1 << 30)
    address = listener.recv()
    await _refuses(listener, address, begin([], _nested(4 * MIB)), "nested too deeply")
    unknown = wire.frame(_Unknown(msgspec.Raw(_nested(4 * MIB))))
    await _refuses(listener, address, unknown, "nested too deeply", control=True)
    await _serves(listener, address)


async def test_announced_frames_take_no_memory(spawn, env):
    listener = spawn(_listen, env=env)
    await _serves(listener, address := listener.recv())
    before = psutil.Process(listener.pid).memory_info().data
    with contextlib.ExitStack() as stack:
        for _ in range(2 * SPARE // wire.MAX_FRAME):
            sock = await sockets.dial(address, wire.Service.CHANNEL, b"", 60, "the listener")
            stack.enter_context(sock).sendall(_header(wire.MAX_FRAME) + b"\0")
        await _serves(listener, address)
        assert psutil.Process(listener.pid).memory_info().data - before < 2 * wire.MAX_FRAME


def _ignore(parent):
    """Takes connections and reads no message. Tells why each one ended."""

    async def handler(connection):
        connection.on_end(lambda: parent.send(connection.error))
        await anyio.sleep_forever()

    async def main():
        await IoThread.acquire().call(lambda: server.open("127.0.0.1:0"))
        parent.send(server.address)
        await anyio.sleep_forever()

    tune(_connection, "_MAX_BACKLOG", MIB)
    server = _server.Server(b"", 120, {wire.Service.CHANNEL: handler})
    _cap()
    anyio.run(main)


async def test_tiny_messages_that_nobody_asked_for_count_as_the_memory_that_they_take(spawn):
    server = spawn(_ignore)
    with await sockets.dial(server.recv(), wire.Service.CHANNEL, b"", 60, "the server") as sock:
        sock.settimeout(60)
        with contextlib.suppress(ConnectionError):
            sock.sendall(wire.frame(_connection._Hello(120)) + wire.frame(0) * 20_000)
        with pytest.raises(transport.ProtocolError, match="nobody asked for"):
            raise server.recv()


def _openings(env):
    """The starts of handshakes that go no further."""
    if "RL_BRIDGE_TLS_CA" not in env:
        return [b"", b"RL", b"RLBR\0\2\1" + bytes(32)]
    hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname="x").do_handshake()
    return [b"", b"\x16\3\1\x40\0\1\1\xff\xff" + bytes(100), hello.read()]


def _until_closed(sock):
    with contextlib.suppress(ConnectionError):
        while sock.recv(1 << 16):
            pass


def _stall(stack, address, opening):
    sock = stack.enter_context(socket.create_connection(sockets.parse(address), 60))
    sock.sendall(opening)
    return sock


async def test_past_512_unfinished_handshakes_the_oldest_go_and_a_real_peer_gets_in(spawn, env):
    _descriptors()
    listener = spawn(_listen, env=env)
    address, openings = listener.recv(), _openings(env)
    with contextlib.ExitStack() as stack:
        stalled = [_stall(stack, address, openings[n % 3]) for n in range(_server.MAX_HANDSHAKES + 60)]
        await _serves(listener, address)
        for sock in stalled[:60]:
            _until_closed(sock)
        assert psutil.Process(listener.pid).num_fds() > _server.MAX_HANDSHAKES - 10  # the rest still wait


async def test_an_unfinished_handshake_runs_out_of_time(spawn, env):
    listener = spawn(_listen, 1000, 0.1, 0.1, env=env)
    address = listener.recv()
    with contextlib.ExitStack() as stack:
        for sock in [_stall(stack, address, opening) for opening in _openings(env)]:
            _until_closed(sock)


async def test_a_sender_past_the_backlog_waits_until_one_is_accepted(monkeypatch):
    monkeypatch.setattr(listening, "_BACKLOG", 2)
    async with transport.listen(lease=120) as listener, contextlib.AsyncExitStack() as stack:

        def connect(timeout):
            return stack.enter_async_context(transport.connect(listener.address, lease=120, timeout=timeout))

        for _ in range(2):
            await connect(60)
        with pytest.raises(TimeoutError):
            await connect(0.5)
        async with await listener.accept(), await listener.accept():
            await connect(60)


async def test_an_answer_from_etcd_that_never_ends(monkeypatch):
    async def endless(stream):
        async with stream:
            with contextlib.suppress(anyio.BrokenResourceError):
                await stream.send(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000000\r\n\r\n")
                while True:
                    await stream.send(bytes(MIB))

    monkeypatch.setattr(gateway, "_MAX_MESSAGE", 4 * MIB)
    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as server,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(server.serve, endless)
        client = gateway.Gateway(f"127.0.0.1:{server.extra(anyio.abc.SocketAttribute.local_port)}", None)
        with pytest.raises(transport.ProtocolError, match=f"over {4 * MIB} bytes"):
            await client.call("kv/range", {})
        await client.aclose()
        tasks.cancel_scope.cancel()


def _zeros(size):
    """A small zstd frame that unpacks to so many zeros."""
    stream = zstandard.ZstdCompressor(level=1).compressobj(size)
    parts = [stream.compress(bytes(MIB)) for _ in range(size // MIB)]
    return b"".join([*parts, stream.flush()])


def _decode_bombs(parent):
    good = ShardLayout([Entry("w", "uint8", (4,), ())])
    names, rest = msgspec.msgpack.decode(good.encoded)
    bomb, piece = _zeros(2 * SPARE), torch.zeros(100, dtype=torch.uint8)
    _cap()
    for parts, match in [
        ((bomb, rest), "within 134217728 bytes"),
        ((names, bomb), "within 134217728 bytes"),
        (
            (zstandard.ZstdCompressor(write_content_size=False).compress(b"\x90"), rest),
            "does not state a size",
        ),
        ((zstandard.compress(_array(64 * MIB, b"\xa0")), rest), "length <= 4194304"),
        ((names, zstandard.compress(b"\x93\xc4\0" + _array((1 << 22) + 1, b"\x90"))), "length <= 4194304"),
        (msgspec.msgpack.decode(ShardLayout([Entry("w", "uint8", (1,) * 65, ())]).encoded), "length <= 64"),
        (msgspec.msgpack.decode(ShardLayout([Entry("w", "uint8", (-1,), ())]).encoded), ">= 0"),
        ((names, zstandard.compress(b"\x93\xc4\0\x91\x96\xa0\x90\x90\xc0\xc0" + _nested(MIB))), "too deeply"),
    ]:
        with pytest.raises(LayoutError, match=match):
            ShardLayout.decode(msgspec.msgpack.encode(parts))
    with pytest.raises(delta.Damaged, match="does not fit 100"):
        delta.patch(b"\1\1" + bomb, piece)
    return ShardLayout.decode(good.encoded).digest == good.digest and not piece.any()


def test_layouts_and_deltas_that_unpack_to_too_much(spawn):
    assert spawn(_decode_bombs).recv()
