"""Deltas and checksums of GPU tensors. On the stand-ins the kernels' own sources run, compiled for the host."""

import sys

import pytest
import torch

from tests.gpu import rigs
from tests.resilience.transfer.test_delta_codec import round_trip
from tests.transport import samples
from transport._runtime import Checksum, checksums
from transport._runtime.cuda import changes, streams

MASK = (1 << 64) - 1


def _split_mix_sum(data):
    total = 0
    for place in range(0, len(data), 8):
        word = (
            int.from_bytes(data[place : place + 8], "little") + (place // 8 + 1) * 0x9E3779B97F4A7C15 & MASK
        )
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
        word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
        total += word ^ word >> 31
    return total & MASK


def _scan_and_sum(parent, case, cupy):
    if not cupy:
        sys.modules["cupy"] = None
    device = torch.empty(0, device=case.device).device
    assert changes.works(device, streams.gpu(device)) == cupy
    assert checksums._kernel_works(device, streams.gpu(device)) == cupy
    for seed in range(25 if case.name.endswith("standin") else 120):
        with streams.side(streams.gpu(device)):  # so that the test's own writes are ordered too
            round_trip(seed, device)
    noise = samples.noise(200_011, 3)
    data = noise.to(device)
    for start, cut, stop in (0, 0, 0), (0, 0, 1), (3, 11, 40), (8, 65_544, 200_011), (0, 256, 131_072):
        got = Checksum(parallel=True).update(data[start:cut]).update(data[cut:stop]).digest()
        assert got == _split_mix_sum(noise[start:stop].numpy().tobytes())


@pytest.mark.parametrize("case", rigs.cases("cuda_ipc"))
@pytest.mark.parametrize("cupy", [True, False], ids=["kernel", "torch"])
def test_any_tile_is_patched_exactly_and_checksums_are_split_mix_sums(spawn, case, cupy):
    rigs.start(spawn, case, _scan_and_sum, cupy).recv()
