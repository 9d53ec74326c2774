"""What is special about `nixl`. Whatever loads it runs in a child, since it cannot be unloaded."""

import ctypes
import gc
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import anyio
import psutil
import pytest
import torch

import transport
from bench.hosts import Network, enter
from tests import ROOT
from tests.fault_points import freeze, tune
from tests.procs import until
from tests.rl_bridge import actors
from tests.rl_bridge.actors import Cluster
from tests.transport.local import MIB, channel, full
from transport._link import registry
from transport._runtime import inject
from transport.backends import _rdma

SIZE = 16  # MiB
OVER_TCP = {"UCX_TLS": "tcp"}


class Trainer(actors.Trainer):
    def __init__(self, *args, **options):
        super().__init__(*args, delta=False, **options)
        self.registered = []
        self.stack.enter_context(inject("nixl.register", self.registered.append))

    def registrations(self):
        return sum(nbytes > SIZE * MIB for nbytes in self.registered)


class Generator(actors.Generator):
    def sync_from_frozen(self, pid):
        """Freeze that process just before the next read begins."""
        sources = [psutil.Process(pid)]

        def freeze_source(ranges):
            if sources:
                sources[0].suspend()
                until(lambda: sources[0].status() == psutil.STATUS_STOPPED)
                sources.clear()

        relayed = []
        with inject("one_sided.before_read", freeze_source), inject("relay.ended", relayed.append):
            return self.sync(), relayed


def test_a_read_that_a_frozen_relay_finishes_late_spoils_no_later_version(url, spawn):
    cluster = Cluster(url, lambda *args: spawn(*args, env=OVER_TCP))
    options = {"backend": "nixl", "mib": SIZE, "lease": 60}
    (trainer,) = cluster.enter(Trainer, [0], **options)
    (relay,), (generator,) = (cluster.enter(Generator, [0], group=name, **options) for name in "ab")
    trainer.publish(1)
    assert relay.sync() == 1
    assert generator.sync_from_frozen(relay.child.pid) == (1, [False])  # it left the relay for the trainer
    trainer.publish(2)
    assert generator.fetch(2) == 2
    relay.thaw()
    time.sleep(0.5)
    assert generator.apply() == 2
    assert generator.holds(2)
    for version in range(3, 8):
        trainer.publish(version)
        assert actors.everyone([relay, generator], "sync", version) == [version] * 2
    assert 1 <= trainer.registrations() <= 3  # each snapshot once, whatever the number of readers


def _lose_a_reader(parent, address):
    async def main():
        async with channel(backend="nixl") as (other, receiver):
            with pytest.raises(transport.PeerLost):
                async with transport.connect(address, backend="nixl", lease=1.5) as sender:
                    await sender.send({"w": full(SIZE * MIB, 1)})
            del sender
            gc.collect()
            await anyio.sleep(0.2)
            parent.send("lost")
            parent.recv()
            await other.send({"w": full(3, 7)})
            return (await receiver.recv()).tensors["w"].tolist()

    ctypes.CDLL(None).mallopt(-3, MIB)  # M_MMAP_THRESHOLD: what is freed is unmapped, as a snapshot is
    return anyio.run(main)


def _freeze_before_reading(parent):
    """An idle channel starts NIXL beforehand, which can take longer than the source's lease."""

    async def main():
        async with channel(backend="nixl"), transport.listen(backend="nixl") as listener:
            parent.send(listener.address)
            async with await listener.accept() as receiver:
                with pytest.raises(transport.PeerLost):
                    await receiver.recv()

    pending = [freeze]
    with inject("one_sided.before_read", lambda ranges: pending and pending.pop()()):
        anyio.run(main)


def test_a_source_survives_a_read_that_comes_after_it_has_given_up_the_link(spawn):
    reader = spawn(_freeze_before_reading, env=OVER_TCP)
    source = spawn(_lose_a_reader, reader.recv(), env=OVER_TCP)
    assert source.recv() == "lost"
    reader.wait_until_frozen()
    reader.thaw()
    reader.recv()
    assert source.ask("go on") == [7, 7, 7]


def _footprint():
    me = psutil.Process()
    caught = Path("/proc/self/status").read_text().partition("SigCgt:")[2].split()[0]
    ports = [c.laddr.ip for c in me.net_connections() if c.status == psutil.CONN_LISTEN]
    return (
        me.num_fds(),
        int(caught, 16) & 1 << (signal.SIGHUP - 1),
        ports,
        dict(os.environ),
        logging.raiseExceptions,
    )


def _use_and_leave(parent):
    async def use():
        async with channel(backend="nixl") as (sender, receiver):
            await sender.send({"w": full(5 * MIB, 7)})
            assert torch.equal((await receiver.recv()).tensors["w"], full(5 * MIB, 7))

    async def main():
        async with channel(backend="nixl"):
            await use()
            descriptors, _, ports, *_ = _footprint()
            assert set(ports) == {"127.0.0.1"}
            for _ in range(5):
                await use()
            until(lambda: _footprint()[0] <= descriptors, 5)  # links to one process share a connection
            before = time.process_time()
            await anyio.sleep(0.5)
            assert time.process_time() - before < 0.1

    anyio.run(use)  # UCX keeps a descriptor or two from its first use on
    return _footprint(), anyio.run(main) or _footprint()


def test_it_idles_stays_on_loopback_and_leaves_the_process_as_it_was(spawn):
    before, after = spawn(_use_and_leave, env=OVER_TCP).recv()
    assert after == before
    assert (after[1], after[2], after[4]) == (0, [], True)
    assert [name for name in after[3] if name.startswith("UCX_")] == ["UCX_TLS"]


def _shared_segments(parent):
    async def main():
        async with channel(backend="nixl"):
            return re.findall("/dev/shm/ucx|/SYSV", Path("/proc/self/maps").read_text())

    return anyio.run(main)


def test_ucx_makes_no_shared_segment_that_a_kill_could_leave_behind(spawn):
    assert spawn(_shared_segments).recv() == []


EXIT = """
import torch
from rl_bridge import blocking

url = blocking.Coordinator().__enter__().url
publisher = blocking.Publisher(url, backend="nixl").__enter__()
subscriber = blocking.Subscriber(url, weights := {"w": torch.zeros(9)}).__enter__()
publisher.publish({"w": torch.ones(9)}, 1)
print(subscriber.sync(timeout=60), int(weights["w"].sum()))
"""


def test_the_interpreter_exits_cleanly_with_a_link_open():
    done = subprocess.run([sys.executable, "-c", EXIT], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "1 9\n"), done.stderr


def _auto_beside_a_device(parent, host, folder, ip, device, lacking):
    """A port that the kernel lists as active, and that no library can open."""
    enter(host)
    (folder / device / "ports/1").mkdir(parents=True)
    (folder / device / "ports/1/state").write_text("4: ACTIVE")
    (folder / "uverbs0").touch()
    tune(_rdma, "SYSFS", folder)
    tune(_rdma, "DEVICES", folder)
    registry.load("shm").rank = None  # as between two hosts
    tune(_rdma, "LEAST_LOCKABLE", 4096)
    if lacking == "lockable memory":
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
        assert ctypes.CDLL(None).unshare(0x10000000) == 0  # CLONE_NEWUSER: root may pass the limit
    if lacking == "the wheel":
        sys.modules.update(nixl_cu12=None, nixl_cu13=None)

    async def chosen():
        async with channel({"address": f"{ip}:0"}) as (sender, _):
            return sender.backend

    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        return [anyio.run(chosen) for _ in range(2)], [
            str(w.message) for w in heard if w.category is RuntimeWarning
        ]


@pytest.mark.parametrize(
    ("device", "lacking", "remedy"),
    [
        ("irdma0", "a provider", "loads no provider for irdma0:1.*install ibverbs-providers"),
        ("mlx5_0", "the wheel", r"pip install 'nixl-cu1[23]==1\.5\.\*'"),
        ("mlx5_0", "lockable memory", "set `ulimit -l unlimited`; ucx"),
        ("mlx5_0", "the device", "NIXL's UCX does not start"),
    ],
)
def test_auto_warns_once_when_it_falls_back_beside_an_active_port(spawn, tmp_path, device, lacking, remedy):
    with Network() as network:
        host = network.add()
        child = spawn(
            _auto_beside_a_device,
            host.path,
            tmp_path,
            host.ip,
            device,
            lacking,
            env={"RL_BRIDGE_TOKEN": "t" * 16},
        )
        chosen, (warning,) = child.recv()
    assert chosen == ["tcp", "tcp"]
    assert re.search(f"uses tcp, although this host has RDMA .{device}:1.*{remedy}", warning)
