"""The sync over real verbs, on an emulated device."""

import contextlib
import ctypes
import os
import re
import signal
import time
import warnings

import psutil
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from rl_bridge import Shard, blocking
from rl_bridge._tools.cli import app
from tests.procs import until
from tests.rl_bridge import actors
from tests.rl_bridge.actors import MIB, everyone
from transport._runtime import inject

PATIENT = 240
SIZE = 48  # MiB, so that a read lasts long enough to be hit


def links(member):
    return {peer.backend for peer in member.statistics().peers}


class Trainer(actors.Trainer):
    def publish_smollm2(self):
        weights = actors.trainer_part(load_file(os.environ["SMOLLM2"]), self.member.rank, 2)
        self.update = self.member.publish(weights, version=1)


class TensorParallel:
    """Half of SmolLM2: the projections into the residual stream by columns, and other matrices by rows."""

    def __init__(self, parent, url, **options):
        whole = load_file(os.environ["SMOLLM2"])
        dims = {n: int("o_proj" in n or "down_proj" in n) for n, t in whole.items() if t.ndim == 2}
        self.expected = actors.part(whole, options["rank"], 2, dims)
        self.weights = {
            name: Shard(torch.zeros(s.tensor.shape, dtype=s.tensor.dtype), s.global_shape, s.offset)
            for name, s in self.expected.items()
        }
        self.stack = contextlib.ExitStack()
        self.member = self.stack.enter_context(blocking.Subscriber(url, self.weights, group="tp", **options))

    def sync(self):
        version = self.member.sync(1, timeout=PATIENT)
        wrong = [
            name
            for name, shard in self.expected.items()
            if not torch.equal(self.weights[name].tensor.view(torch.int16), shard.tensor.view(torch.int16))
        ]
        return version, wrong, links(self.member)

    def close(self):
        self.stack.close()


class Generator(actors.Generator):
    def sync_from_a_stopped_source(self, pid):
        """Returns the bytes of the reads that began and ended while the source was stopped."""
        source, read = psutil.Process(pid), []

        def stop(ranges):
            source.send_signal(signal.SIGSTOP)
            until(lambda: source.status() == psutil.STATUS_STOPPED)

        def resume(ranges):
            if source.status() == psutil.STATUS_STOPPED:
                read.append(int(ranges.lengths.sum()))
            source.send_signal(signal.SIGCONT)

        with inject("one_sided.before_read", stop), inject("one_sided.after_read", resume):
            self.sync(timeout=PATIENT)
        return sum(read)

    def sync_and_listen(self):
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            self.sync(timeout=PATIENT)
        return links(self.member), [str(w.message) for w in heard if "RDMA" in str(w.message)]


@pytest.mark.parametrize(("backend", "expected"), [("auto", "nixl"), ("ucx", "ucx")], ids=["auto", "ucx"])
def test_smollm2_goes_bit_exact_from_two_trainers_to_two_generators(job, backend, expected):
    trainers = job.enter(Trainer, 2, backend=backend)
    generators = job.enter(TensorParallel, 2, backend=backend)
    before, nbytes = job.traffic(), os.path.getsize(os.environ["SMOLLM2"])
    everyone(trainers, "publish_smollm2")
    assert everyone(generators, "sync") == [(1, [], {expected})] * 2
    moved = job.traffic() - before
    print(f"{nbytes} bytes of weights; {moved}")
    assert moved.rdma > 0.99 * nbytes
    assert moved.tcp < 0.01 * nbytes
    everyone(generators, "close")
    everyone(trainers, "close")


def test_a_read_completes_while_its_source_is_stopped(job):
    (trainer,), (generator,) = job.enter(Trainer, mib=16), job.enter(Generator, mib=16, group="a")
    trainer.publish(1)
    assert generator.sync_from_a_stopped_source(trainer.child.pid) >= 16 * MIB
    assert generator.holds(1)


def _start_the_second_version(job):
    """Returns in the middle of a read of version 2, by a generator that holds version 1."""
    (trainer,) = job.enter(Trainer, mib=SIZE, delta=False)
    (generator,) = job.enter(Generator, mib=SIZE, group="a")
    trainer.publish(1)
    assert generator.sync(timeout=PATIENT) == 1
    trainer.publish(2)
    return trainer, generator


def _wait_for_mid_read(job, before):
    until(lambda: (job.traffic() - before).rdma > 2 * MIB, PATIENT)


def test_a_generator_keeps_its_weights_when_its_source_is_killed_in_mid_read(job):
    trainer, generator = _start_the_second_version(job)
    before = job.traffic()
    generator.start("sync", 2, timeout=15)
    _wait_for_mid_read(job, before)
    trainer.kill()
    with pytest.raises(TimeoutError):
        generator.result()
    assert (job.traffic() - before).rdma < SIZE * MIB
    assert generator.get("version") == 1
    assert generator.holds(1)
    (successor,) = job.enter(Trainer, mib=SIZE)
    successor.publish(3)
    assert generator.sync(3, timeout=PATIENT) == 3
    assert generator.holds(3)


def test_a_trainer_serves_on_when_its_reader_is_killed_in_mid_read(job):
    trainer, generator = _start_the_second_version(job)
    before = job.traffic()
    generator.start("sync", 2, timeout=PATIENT)
    _wait_for_mid_read(job, before)
    generator.kill()
    time.sleep(1)
    assert (job.traffic() - before).rdma < SIZE * MIB
    (successor,) = job.enter(Generator, mib=SIZE, group="b")
    assert successor.sync_and_listen() == ({"nixl"}, [])
    assert successor.holds(2)
    trainer.close()


def _without_providers(base):
    def make(*args, **options):
        _hide_providers()
        return base(*args, **options)

    return make


def _hide_providers():
    assert ctypes.CDLL(None).mount(b"none", b"/etc/libibverbs.d", b"tmpfs", 0, None) == 0


def test_a_fall_back_to_tcp_is_one_warning_with_the_remedy(job):
    trainers = job.enter(Trainer, 2, mib=1)
    (generator,) = job.enter(_without_providers(Generator), mib=1, group="a")
    everyone(trainers, "publish", 1)
    backends, (warning,) = generator.sync_and_listen()
    assert backends == {"tcp"}
    assert re.search("uses tcp, although .*rxe0:1.* loads no provider .* install ibverbs-providers", warning)
    assert generator.holds(1)


def _doctor(parent, *arguments):
    result = CliRunner().invoke(app, ["doctor", "--megabytes=4", f"--timeout={PATIENT}", *arguments])
    return result.exit_code, result.output


def test_the_doctor_finds_rdma_between_two_hosts(job):
    near, far = job.add_host(), job.add_host()
    listening = job.start(_doctor, far, f"--listen={far.ip}:7500")
    status, output = job.start(_doctor, near, f"--connect={far.ip}:7500", "--backend=auto").recv(600)
    assert status == 0, output
    assert "Active RDMA ports: rxe0:1" in output
    assert re.search(r"auto +ok .* through nixl", output)
    assert listening.recv()[0] == 0
