"""Ranks and addresses from the environment, IPv6, and hosts with several interfaces."""

import os
import socket
import subprocess

import pytest
import torch

import rl_bridge
import transport
from bench.hosts import Network, enter
from rl_bridge import Shard
from rl_bridge.blocking import Coordinator, Job, Publisher, Subscriber

LOCAL = "tcp://127.0.0.1:29600"  # for root, outside Slurm


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in [
        n
        for n in os.environ
        if n.startswith(("SLURM_", "RL_BRIDGE_", "MASTER_", "OMPI_", "PMI_")) or n == "RANK"
    ]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("", ("tcp://127.0.0.1:29600", 0, 1)),
        ("RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 MASTER_ADDR=box", ("tcp://127.0.0.1:29600", 3, 4)),
        (
            "RANK=9 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 MASTER_ADDR=box SLURM_PROCID=1",
            ("tcp://box:29600", 9, 16),
        ),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=::1", ("tcp://[::1]:29600", 1, 2)),
        (
            "SLURM_PROCID=5 SLURM_STEP_ID=0 SLURM_NTASKS=8 SLURM_NNODES=4 SLURM_JOB_NODELIST=r[2-3]gpu[07-09,12],x1",
            ("tcp://r2gpu07:29600", 5, 8),
        ),
        ("SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2 RL_BRIDGE_URL=tcp://a:1", ("tcp://a:1", 1, 2)),
        # A batch script has the allocation's variables, and is one process.
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NNODES=2 SLURM_JOB_NODELIST=n[1-2]", (LOCAL, 0, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290", (LOCAL, 0, 1)),  # salloc's shell
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4", (LOCAL, 2, 4)),
        ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALNRANKS=4", (LOCAL, 2, 4)),
        (  # mpirun starts its daemons, one on each of the other nodes, as a step
            "OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_SIZE=16 OMPI_COMM_WORLD_LOCAL_SIZE=8 SLURM_PROCID=0 "
            "SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NODELIST=n2 SLURM_JOB_NODELIST=n[1-2]",
            ("tcp://n1:29600", 9, 16),
        ),
        (  # srun --mpi=pmi2
            "PMI_RANK=1 PMI_SIZE=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1",
            (LOCAL, 1, 2),
        ),
    ],
)
def test_the_place_comes_from_the_launcher(monkeypatch, env, expected):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    for pair in env.split():
        monkeypatch.setenv(*pair.split("="))
    with rl_bridge.launched() as place:
        assert (place["url"], place["rank"], place["world_size"]) == expected


def test_a_broken_environment_is_named(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match=r"WORLD_SIZE .* not set"), rl_bridge.launched():
        pass


def test_mpirun_over_several_nodes_asks_where_to_meet(monkeypatch):
    for name, value in {"RANK": "1", "SIZE": "2", "LOCAL_SIZE": "1"}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", value)
    with pytest.raises(ValueError, match="set RL_BRIDGE_URL"), rl_bridge.launched():
        pass


def sync_over_ipv6(parent, namespace):
    enter(namespace)
    w = torch.zeros(3)
    with (
        Coordinator("[::1]:0") as coordinator,
        Subscriber(coordinator.url, {"w": w}, backend="tcp") as subscriber,
        Publisher(coordinator.url) as publisher,
        Job(coordinator.url) as job,
    ):
        publisher.publish({"w": torch.ones(3)}, version=1)
        subscriber.sync(timeout=20)
        return w.tolist(), {member.address.rpartition(":")[0] for member in job.members()}


def test_ipv6(spawn):
    with Network() as network:
        assert spawn(sync_over_ipv6, network.add().path).recv() == ([1, 1, 1], {"[::1]"})


def launched_rank(parent, namespace, role, master):
    enter(namespace)
    # A first interface that no other host can reach, as with docker0.
    for command in (
        "link add decoy type veth peer name other",
        "addr add 192.0.2.1/24 dev decoy",
        "link set decoy up",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    resolve = socket.getaddrinfo  # as on Debian, a host's own name leads to loopback
    socket.getaddrinfo = lambda name, *args, **kwargs: resolve(
        master if name == "node0" else name, *args, **kwargs
    )
    with rl_bridge.launched(host=role == "trainer") as place:
        if role == "generator":
            w = torch.zeros(4)
            with Subscriber(weights={"w": w}, **place) as subscriber:
                subscriber.sync(timeout=30)
            return w.tolist()
        with Publisher(**place) as publisher:
            half = Shard(torch.full((2,), place["rank"] + 1.0), (4,), (2 * place["rank"],))
            return len(publisher.publish({"w": half}, version=1).wait(30).delivered)


def test_three_hosts_with_several_interfaces_and_rank_0_as_the_coordinator(spawn):
    with Network() as network:
        hosts = [network.add() for _ in range(3)]
        job = {"RL_BRIDGE_TOKEN": "secret", "MASTER_ADDR": "node0"}
        trainer = {**job, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
        ranks = [
            spawn(launched_rank, hosts[0].path, "trainer", "127.0.1.1", env={**trainer, "RANK": "0"}),
            spawn(launched_rank, hosts[1].path, "trainer", hosts[0].ip, env={**trainer, "RANK": "1"}),
            spawn(launched_rank, hosts[2].path, "generator", hosts[0].ip, env=job),
        ]
        assert [rank.recv() for rank in ranks] == [1, 1, [1, 1, 2, 2]]


def test_an_interface_can_be_named(url):
    with Publisher(url, address="lo:0"), Job(url) as job:
        assert job.members()[0].address.startswith("127.0.0.1:")


def test_hosting_for_other_nodes_needs_a_token():
    with pytest.raises(transport.AuthError, match="token"), rl_bridge.launched("tcp://0.0.0.0:0", host=True):
        pass
