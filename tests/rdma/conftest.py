"""These tests run inside tests/rdma/guest. Each rank has a network namespace, and all share the device rxe0."""

import ctypes
import multiprocessing
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from bench.hosts import Network
from rl_bridge import blocking
from tests import procs
from tests.rl_bridge.actors import Cluster

COUNTERS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
MTU = 4096
_NEW_MOUNTS = 0x20000  # CLONE_NEWNS
LEASE = 60.0  # the emulator is slow, and a death must be noticed without it


class Traffic(NamedTuple):
    rdma: int
    """At most this many bytes went through the device, which counts only packets."""
    tcp: int

    def __sub__(self, other):
        return Traffic(self.rdma - other.rdma, self.tcp - other.tcp)


class Job:
    def __init__(self, network, spawn):
        self.network, self._spawn = network, spawn
        self.url = self.start(_coordinate, host := self.add_host(), f"{host.ip}:0").recv()

    def add_host(self):
        """UCX looks for a route from the device's interface, so each host gets a copy of that."""
        host = self.network.add()
        commands = ["link add v0 type veth peer name v1", "address add 192.0.2.1/24 dev v0"]
        commands += ["link set v0 up", "link set v1 up", ""]
        subprocess.run([*host.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
        return host

    def start(self, function, host, *args, **options):
        with host.entered():
            return self._spawn(_on_its_host, function, *args, **options)

    def enter(self, kind, world_size=1, env=None, **options):
        """Ranks, each on a new host."""

        def spawn(function, *args):
            return self.start(function, self.add_host(), *args, env=env)

        return Cluster(self.url, spawn).enter(
            kind, range(world_size), world_size=world_size, lease=LEASE, **options
        )

    def traffic(self):
        packets = int((COUNTERS / "sent_pkts").read_text())
        return Traffic(packets * MTU, sum(host.counters().sent for host in self.network.hosts))


def _on_its_host(parent, function, *args):
    """UCX finds interfaces in sysfs, which shows those of whoever mounted it."""
    assert ctypes.CDLL(None).unshare(_NEW_MOUNTS) == 0
    fresh = tempfile.mkdtemp()
    binds = [f"mount --bind {fresh}/{path} /sys/{path}" for path in ("class/net", "devices/virtual/net")]
    subprocess.run(" && ".join([f"mount -t sysfs s {fresh}", *binds]), shell=True, check=True)
    return function(parent, *args)


def _coordinate(parent, address):
    with blocking.Coordinator(address) as coordinator:
        parent.send(coordinator.url)
        parent.recv()


@pytest.fixture
def job(spawn, monkeypatch):
    monkeypatch.setenv("RL_BRIDGE_TOKEN", os.urandom(16).hex())
    # Importing torch takes a minute here, so children are forked from this process, which has no threads.
    monkeypatch.setattr(procs, "_context", multiprocessing.get_context("fork"))
    monkeypatch.setattr(procs.Child.recv, "__defaults__", (300,))
    with Network() as network:
        yield Job(network, spawn)
