"""What ordinary processes do: they fork, and run out of descriptors."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

import transport
from rl_bridge.blocking import Coordinator, Job, Publisher, Subscriber
from tests.procs import until


def descriptors(pid="self"):
    found = set()
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return found - {"/dev/null"}


def forking_trainer(parent, url):
    before = descriptors()
    with Coordinator() as own, Publisher(url, lease=60) as publisher:
        parent.send(own.url)
        publisher.wait_for(2, timeout=30)
        publisher.publish({"w": torch.ones(1 << 16)}, 1).wait(30)
        if not os.fork():  # as a DataLoader starts a worker
            parent.send((os.getpid(), descriptors() - before))
        time.sleep(60)


def test_a_forked_child_does_not_keep_a_killed_parents_place(store_url, spawn):
    with contextlib.ExitStack() as stack:
        subscribers = [
            stack.enter_context(Subscriber(store_url, {"w": torch.zeros(1 << 16)}, backend=name, lease=60))
            for name in ("shm", "tcp")
        ]
        trainer = spawn(forking_trainer, store_url)
        address = trainer.recv()
        for subscriber in subscribers:
            subscriber.sync(timeout=30)
        worker, inherited = trainer.recv()
        stack.callback(psutil.Process(worker).kill)
        assert not inherited
        os.kill(trainer.pid, 9)
        job = stack.enter_context(Job(store_url))
        until(lambda: all(member.role != "trainer" for member in job.members()), 20)
        stack.enter_context(Coordinator(address))


CHILD_LEAVES = """
import gc, os, sys, torch, rl_bridge, transport.blocking
from rl_bridge.blocking import Coordinator, Job, Publisher, Subscriber
w = torch.zeros(1 << 20)
with (
    Coordinator() as coordinator,
    Job(coordinator.url),
    Publisher(coordinator.url) as publisher,
    Subscriber(coordinator.url, {"w": w}) as subscriber,
    rl_bridge.Metrics(),
    transport.blocking.listen() as listener,
    transport.blocking.connect(listener.address) as sender,
    listener.accept() as receiver,
):
    for version, leave in enumerate(["sys.exit(0)", "own_job(); sys.exit(0)", "sys.exit(3)", None]):
        publisher.publish({"w": torch.full_like(w, version)}, version)
        sender.send({"w": w[:4]}, meta=version)
        assert receiver.recv(timeout=30).meta == version
        print(subscriber.sync(timeout=30), w[-1].item(), flush=True)
        if leave and (pid := os.fork()):
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        elif leave:
            def own_job():
                try:
                    subscriber.sync()
                except RuntimeError as error:
                    assert "forked" in str(error)
                with Coordinator() as mine, Job(mine.url) as job:
                    assert job.members() == []
                gc.collect()
            exec(leave)
"""


def test_a_forked_child_leaves_the_with_block_quietly_and_the_parent_goes_on():
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", CHILD_LEAVES], capture_output=True, text=True, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split("\n") == ["0 0.0", "0", "1 1.0", "0", "2 2.0", "3", "3 3.0", ""]


def limited_trainer(parent, soft, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with Coordinator() as coordinator, Publisher(coordinator.url, linger=0) as publisher:
        publisher.publish({"w": torch.ones(64)}, 1)
        parent.send(coordinator.url)
        parent.recv()
        held = []
        with contextlib.suppress(OSError):
            while True:
                held.append(socket.socket())
        parent.send("full")
        parent.recv()
        held.clear()
        parent.send("free")
        parent.recv()


def readers(stack, url, count):
    options = {"backend": "tcp", "serve": False, "linger": 0, "lease": 30}
    return [stack.enter_context(Subscriber(url, {"w": torch.zeros(64)}, **options)) for _ in range(count)]


@pytest.mark.parametrize("limits", [(64, 4096), (128, 128)], ids=["soft", "hard"])
def test_a_fifth_as_many_tcp_readers_as_descriptors_are_served(spawn, monkeypatch, limits):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    trainer = spawn(many_cores, limited_trainer, *limits)
    with contextlib.ExitStack() as stack:
        for subscriber in readers(stack, trainer.recv(), 25):
            subscriber.sync(timeout=10)
            assert subscriber.weights["w"].min() == 1


def many_cores(parent, function, *args):
    os.sched_getaffinity = lambda _: range(64)
    function(parent, *args)


def test_a_process_without_descriptors_says_so_to_those_who_dial_it(spawn):
    trainer = spawn(limited_trainer, 256, 256)
    url, why = trainer.recv(), r"file descriptors.* 256\b.*ulimit -n"
    with contextlib.ExitStack() as stack:
        (subscriber,) = readers(stack, url, 1)
        assert trainer.ask("fill") == "full"
        with pytest.raises(transport.TransportError, match=rf"trainer rank 0.*{why}"):
            subscriber.sync(timeout=10)
        with pytest.raises(transport.TransportError, match=rf"the coordinator.*{why}"):
            readers(stack, url, 1)
        assert trainer.ask("free") == "free"
        assert readers(stack, url, 1)[0].sync(timeout=10) == 1


def limited_generator(parent, url):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with Subscriber(url, {"w": torch.zeros(64)}) as subscriber:
        held = []
        with contextlib.suppress(OSError):
            while True:
                held.append(socket.socket())
        subscriber.sync(timeout=10)


def test_a_generator_without_descriptors_blames_itself(url, spawn):
    with Publisher(url, linger=0) as publisher:
        publisher.publish({"w": torch.ones(64)}, 1)
        with pytest.raises(transport.TransportError, match=r"this process .*file descriptors.* 256\b"):
            spawn(limited_generator, url).recv()
