"""Routes with a GPU at one end or both."""

import time

import pytest
import torch

from rl_bridge import Shard, blocking

from . import rigs


@pytest.fixture
def url():
    with blocking.Coordinator("127.0.0.1:0") as coordinator:
        yield coordinator.url


def _versions():
    full = torch.rand(3, 300, 501, generator=torch.Generator().manual_seed(0))
    for version in range(3):
        full.view(-1)[version::499] += 1
        yield version, full


def _train(parent, case, url, pause, options):
    sent = []
    with blocking.Publisher(url, **options) as publisher:
        publisher.wait_for(timeout=60)
        for version, full in _versions():
            local = full.to(case.device if case else "cpu")
            update = publisher.publish({str(name): part for name, part in enumerate(local)}, version)
            time.sleep(pause if version == 1 else 0)
            report = update.wait(timeout=60)
            assert report.delivered == ["g"]
            sent.append(report.bytes_sent)
    return sent


def _generate(parent, case, url, options):
    local = torch.zeros(3, 300, 251, device=case.device if case else "cpu")
    weights = {str(name): Shard(part, (300, 501), (0, 250)) for name, part in enumerate(local)}
    with blocking.Subscriber(url, weights, group="g", **options) as subscriber:
        for version, full in _versions():
            subscriber.sync(version, timeout=60)
            assert torch.equal(local.cpu(), full[..., 250:])


@pytest.mark.parametrize("case", rigs.cases("cuda_ipc"))
@pytest.mark.parametrize("gpu_trains", [True, False])
def test_a_gpu_and_a_host_agree_on_the_checksums_of_deltas(spawn, url, case, gpu_trains):
    def start(on_gpu, function, *args):
        return rigs.start(spawn, case, function, *args) if on_gpu else spawn(function, None, *args)

    generator = start(not gpu_trains, _generate, url, {})
    dense, *deltas = start(gpu_trains, _train, url, 0, {"backend": "tcp", "delta": True}).recv()
    generator.recv()
    assert max(deltas) < dense / 50  # a delta with the wrong checksum would have been fetched again


@pytest.mark.parametrize("case", rigs.cases("cuda_ipc"))
def test_the_low_memory_modes_write_no_memory_of_the_default_stream(spawn, url, case):
    generator = rigs.start(spawn, case, _generate, url, {"staging": False})
    assert len(set(rigs.start(spawn, case, _train, url, 0, {"snapshot": False}).recv())) == 1
    generator.recv()


def test_over_nccl_a_trainer_that_is_not_in_a_call_does_not_make_its_reader_slow(spawn, url):
    case, options = rigs.standin("nccl"), {"backend": "nccl", "lease": 3}
    generator = rigs.start(spawn, case, _generate, url, options)
    assert len(rigs.start(spawn, case, _train, url, 4, options | {"min_rate": 1e9}).recv()) == 3
    generator.recv()
