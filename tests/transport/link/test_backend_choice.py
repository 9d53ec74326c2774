"""Which backend a link gets, and backends from other packages."""

import errno
import logging
import os
import socket

import psutil
import pytest

import transport
from tests.procs import until
from tests.transport.local import MIB, channel, full, still_serves

pytestmark = pytest.mark.anyio

PLUGIN = """
import torch
from transport import BackendUnavailable, PeerLost
from transport.backends import Backend

class Pigeon(Backend):
    sock = None

    def open(self, setup):
        self.sock, self.buffer = setup.stream(), torch.empty(4096, dtype=torch.uint8)

    def send(self, payload):
        for chunk in payload.chunks(4096):
            chunk.pack(self.buffer)
            self.sock.sendall(self.buffer.numpy()[: chunk.nbytes])

    def recv(self, payload):
        for chunk in payload.chunks(4096):
            if self.sock.recv_into(self.buffer.numpy(), chunk.nbytes, 256) < chunk.nbytes:  # MSG_WAITALL
                raise ConnectionError("closed")
            chunk.unpack(self.buffer)

    def abort(self):
        self.sock.shutdown(2)

    def close(self):
        if self.sock:
            self.sock.close()

class Swift(Pigeon):
    rank = 45

class Lost(Pigeon):
    def open(self, setup):
        if not setup.sending:
            raise BackendUnavailable("the loft is shut")
        setup.aborted.wait()
        raise PeerLost("its connection closed")

class Lopsided(Pigeon):
    def open(self, setup):
        if not setup.sending:
            raise BackendUnavailable("the loft is shut")
        super().open(setup)

class Buggy(Pigeon):
    def recv(self, payload):
        raise KeyError("oops")
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "pigeon_post.py").write_text(PLUGIN)
    (info := tmp_path / "pigeon_post-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: pigeon-post\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[rl_bridge.backends]\npigeon = pigeon_post:Pigeon\nbuggy = pigeon_post:Buggy\nbroken = not_there:X\n"
        "lost = pigeon_post:Lost\nlopsided = pigeon_post:Lopsided\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("listening", "connecting", "chosen"),
    [
        ("auto", "auto", "shm"),
        ("tcp", "auto", "tcp"),
        ("auto", ["tcp", "shm"], "tcp"),
        (["tcp", "shm"], ["shm", "tcp"], "shm"),
        ("auto", ["broken", "pigeon"], "pigeon"),
        ("auto", ["lopsided", "pigeon"], "pigeon"),  # one end has asked for a stream before it fails
    ],
)
async def test_choice(plugin, listening, connecting, chosen):
    async with channel({"backend": listening}, backend=connecting) as (sender, receiver):
        assert (sender.backend, receiver.backend) == (chosen, chosen)
        await sender.send({"w": full(10_001, 5)})
        assert (await receiver.recv()).tensors["w"].tolist() == [5] * 10_001


async def test_auto_takes_a_plug_in_by_its_rank(plugin, tmp_path):
    with (tmp_path / "pigeon_post-1.0.dist-info/entry_points.txt").open("a") as points:
        points.write("swift = pigeon_post:Swift\n")
    async with channel() as (sender, receiver):
        assert (sender.backend, receiver.backend) == ("swift", "swift")


@pytest.mark.parametrize(
    ("backend", "match"),
    [
        ("shm", "no backend in common"),
        ("broken", "broken: .*No module named 'not_there'"),
        ("lost", "on the peer, the loft is shut"),
    ],
)
async def test_a_named_backend_is_never_replaced(plugin, backend, match):
    async with transport.listen(backend=["tcp", "broken", "lost"]) as listener:
        with pytest.raises(transport.BackendUnavailable, match=match):
            await transport.connect(listener.address, backend=backend).__aenter__()
        await still_serves(listener)


async def test_a_fault_in_a_backend_ends_the_link_with_its_text(plugin):
    with pytest.raises(transport.PeerLost):  # noqa: PT012
        async with channel(backend="buggy") as (sender, receiver):
            await sender.send({"w": full(1, 1)})
            with pytest.raises(transport.TransportError, match=r"KeyError.*oops"):
                await receiver.recv()


@pytest.mark.parametrize(
    ("module", "call", "code"),
    [
        (os, "memfd_create", errno.EPERM),
        (os, "ftruncate", errno.ENOSPC),
        (socket, "send_fds", errno.EPERM),
        (socket, "recv_fds", errno.EPERM),
    ],
)
async def test_refused_shared_memory_falls_back_and_says_why(module, call, code, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(module, call, refuse)
    caplog.set_level(logging.INFO, "transport")
    before = psutil.Process().num_fds()
    async with channel() as (sender, receiver):
        assert sender.backend == "tcp"
        await sender.send({"w": full(3 * MIB, 5)})
        assert (await receiver.recv()).tensors["w"].min() == 5
    reasons = [line for line in caplog.messages if line.startswith("passed over shm")]
    assert len(reasons) == 2
    assert all(os.strerror(code) in reason for reason in reasons)
    with pytest.raises(transport.BackendUnavailable, match=os.strerror(code)):
        await channel(backend="shm").__aenter__()
    until(lambda: psutil.Process().num_fds() <= before)
