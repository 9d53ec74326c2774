"""Threads, descriptors, memory, imports and the interpreter's exit."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import anyio
import psutil
import pytest
import torch
import xxhash

import transport
from tests import ROOT
from tests.procs import until
from tests.transport.local import MIB, channel, full, still_serves


def _churn(parent):
    gc.disable()  # what a cycle holds is a leak until the collector happens to run
    process = psutil.Process()

    def usage():
        return (
            threading.active_count(),
            process.num_fds(),
            Path("/proc/self/maps").read_text().count("memfd:"),
        )

    async def main():
        outside = usage()
        async with transport.listen() as listener:
            listening = usage()
            for backend in ["shm", "tcp"] * 15:
                await still_serves(listener, backend=backend)
            until(lambda: usage()[1:] == listening[1:], timeout=5)
            assert usage()[0] <= listening[0] + 6
        until(lambda: usage() == outside, timeout=5)

        async with channel() as (sender, receiver):
            sent, target = full(MIB, 1), full(MIB, 0)
            await sender.send({"w": sent, "v": sent})
            made = (await receiver.recv(into={"w": target})).tensors["v"]
            alive = weakref.WeakSet(
                [sent.untyped_storage(), target.untyped_storage(), made.untyped_storage()]
            )
            assert len(alive) == 3
            del sent, target, made
            await anyio.sleep(0)
            until(lambda: not alive, timeout=5)

    anyio.run(main)


def test_threads_descriptors_mappings_and_tensors_are_given_back(spawn):
    spawn(_churn).recv()


HUGE = 2**31 + 8


def _peak():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def _move_a_huge_tensor(parent):
    """Both ends are here, so the peak covers both. The source is strided: it must be packed in pieces."""
    # 17 rows, each the one before it shifted by a byte, so that the source needs little memory.
    row = torch.randint(256, (8 * 15790321 + 16,), dtype=torch.uint8)
    source = row.as_strided((17, 8 * 15790321), (1, 1))
    target = transport._runtime.memory.empty(source.shape, torch.uint8, torch.device("cpu"))
    assert target.nbytes == HUGE

    async def main():
        for backend in ("shm", "tcp"):
            target.zero_()
            before = _peak()
            async with channel(backend=backend) as (sender, receiver), anyio.create_task_group() as group:
                group.start_soon(sender.send, {"w": source})
                await receiver.recv(into={"w": target})
            assert _peak() - before < 64 * MIB
            for got, expected in zip(target.numpy(), source.numpy(), strict=True):
                assert xxhash.xxh3_64_digest(got) == xxhash.xxh3_64_digest(expected)

    anyio.run(main)


def test_a_tensor_past_two_gibibytes_moves_through_bounded_buffers(spawn):
    spawn(_move_a_huge_tensor).recv(timeout=150)


def _fork_and_use(parent):
    async def main():
        async with channel() as (sender, receiver), transport.listen() as listener:
            if not (pid := os.fork()):
                code = 1
                try:
                    thread = threading.Thread(target=anyio.run, args=(in_child, sender, listener, ok := []))
                    thread.start()
                    thread.join(30)
                    code = 0 if ok else 1
                finally:
                    os._exit(code)
            assert os.waitpid(pid, 0)[1] == 0
            await sender.send({}, meta="still open")
            assert (await receiver.recv()).meta == "still open"

    async def in_child(sender, inherited, ok):
        with pytest.raises(RuntimeError, match="forked"):
            await sender.send({})
        with pytest.raises(RuntimeError, match="forked"):
            await inherited.accept(timeout=0)
        async with transport.listen() as listener:
            await still_serves(listener)
        ok.append(True)

    anyio.run(main)


def test_a_forked_child_has_channels_of_its_own_and_leaves_the_parents_alone(spawn):
    spawn(_fork_and_use).recv()


SCRIPT = """
import os, sys, threading, torch
environment, threads, loaded = dict(os.environ), len(os.listdir("/proc/self/task")), set(sys.modules)
import transport, resilience, rl_bridge
for package in (transport, resilience, rl_bridge):
    assert all(hasattr(package, name) for name in package.__all__)
assert (dict(os.environ), len(os.listdir("/proc/self/task"))) == (environment, threads)
optional = {"ucxx", "cupy", "nccl", "nixl", "transformers", "safetensors", "matplotlib", "trio", "vllm", "httpx"}
assert not optional & (set(sys.modules) - loaded), optional & set(sys.modules)
assert not torch.cuda.is_initialized()

import asyncio
async def leave_in_mid_transfer():
    global kept
    kept = [transport.listen()]
    listener = await kept[0].__aenter__()
    kept.append(transport.connect(listener.address))
    sender, receiver = await kept[1].__aenter__(), await listener.accept()
    target = torch.empty(4096, 1 << 18, dtype=torch.uint8)[:, ::2]  # strided, so the workers are inside torch
    target[0, 0] = 0
    source = torch.ones(1, dtype=torch.uint8).expand(target.shape)
    kept += map(asyncio.ensure_future, [sender.send({"w": source}), receiver.recv(into={"w": target})])
    while not target[0, 0]:
        await asyncio.sleep(0.001)
asyncio.new_event_loop().run_until_complete(leave_in_mid_transfer())
print("left")
"""


def test_importing_does_nothing_and_exiting_in_mid_transfer_is_clean():
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert (run.returncode, run.stdout) == (0, "left\n"), run.stderr
