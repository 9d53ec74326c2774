"""Deltas against plain torch."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zstandard

from resilience._transfer.delta import Damaged, changed, encode, gather, patch
from tests.transport import samples


def versions(rng, count, unit, shares, device="cpu"):
    """Two buffers, in each stretch of which about its share of the elements differ by one bit."""
    old = samples.noise(count * unit, rng.randrange(1 << 30))
    new, draw = old.clone(), np.random.default_rng(rng.randrange(1 << 30))
    at = np.flatnonzero(draw.random(count) < np.array(shares)[np.arange(count) * len(shares) // count])
    new.numpy()[at * unit + draw.integers(unit, size=len(at))] ^= 1 << rng.randrange(8)
    return old.to(device), new.to(device), at


def delta_of(old, new, unit):
    positions = changed(old, new, unit).offsets // unit
    return encode(positions, gather(new, positions, unit))


def round_trip(seed, device="cpu"):
    rng = random.Random(seed)
    unit, count = rng.choice([1, 2, 4, 8]), 8 * rng.choice([1, rng.randrange(1, 99), rng.randrange(1, 9999)])
    shares = rng.choices([0, 0.001, 0.05, 0.2, 0.4, 1], k=rng.randint(1, 3))
    old, new, expected = versions(rng, count, unit, shares, device)
    offsets, dense = changed(old, new, unit)
    sparse = np.ones(count, bool)
    for start, stop in dense // unit:
        sparse[start:stop] = False
    assert (offsets // unit).tolist() == expected[sparse[expected]].tolist()
    assert max(shares) > 0.2 or sparse.all()

    guard = torch.full((rng.randrange(1, 16),), 7, dtype=torch.uint8, device=device)
    memory = torch.cat([guard, old, guard])
    data, delta = memory[len(guard) : -len(guard)], delta_of(old, new, unit)
    for start, stop in dense:
        data[start:stop] = new[start:stop]
    for _ in range(2):
        patch(delta, data)
        assert torch.equal(memory, torch.cat([guard, new, guard]))


def test_any_bytes_are_patched_exactly_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(round_trip, range(300)))


def test_only_the_stretches_that_have_changed_much_go_dense():
    old, new, _ = versions(random.Random(0), 1 << 19, 2, [0.01, 1, 0, 0.6])
    assert (changed(old, new, 2).dense / (1 << 18)).tolist() == [[1, 2], [3, 4]]


def test_a_mangled_delta_is_refused_or_still_right():
    rng = random.Random(0)
    old, new, _ = versions(rng, 9000, 2, [0.05])
    delta, refused = delta_of(old, new, 2), 0
    for _ in range(1500):
        bad, at = bytearray(delta), rng.choice([rng.randrange(1, 16), rng.randrange(1, len(delta))])
        match rng.randrange(4):
            case 0:
                bad[at - 1] ^= 1 << rng.randrange(8)
            case 1:
                del bad[at:]
            case 2:
                bad[at : at + rng.randrange(4)] = rng.randbytes(rng.randrange(1, 9))
            case 3:
                bad += rng.choice([b"\0", delta[2:]])
        piece, expected = old.clone(), new
        try:
            patch(bytes(bad), piece)
        except Damaged:
            refused, expected = refused + 1, old
        assert torch.equal(piece, expected)
    assert refused > 1400


@pytest.mark.parametrize(
    ("header", "planes"),
    [
        ([1, 1], bytes([100, 1])),  # one past the end
        ([1, 1], bytes([60, 60, 1, 1])),
        ([8, 1], bytes([5, 255, *[0, 255] * 7, 1, 1])),  # a gap that wraps around
        ([1, 8], bytes(9)),  # 100 bytes are not whole elements
        ([0, 1], bytes([1])),
        ([1, 1], bytes(3)),
        ([1, 1], b""),
        pytest.param([1, 1], bytes(1 << 24), id="huge"),
    ],
)
@pytest.mark.parametrize("sized", [True, False])
def test_a_sound_frame_that_does_not_fit_writes_and_allocates_nothing(header, planes, sized):
    delta = bytes(header) + zstandard.ZstdCompressor(write_content_size=sized).compress(planes)
    piece = torch.zeros(100, dtype=torch.uint8)
    tracemalloc.start()
    try:
        with pytest.raises(Damaged):
            patch(delta, piece)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert not piece.any()
