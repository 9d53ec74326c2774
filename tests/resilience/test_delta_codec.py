"""Deltas against plain torch."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xxhash
import zstandard

from resilience import Box
from resilience._layout.boxes import whole
from resilience._transfer.delta import Damaged, changed, checksum, encode, patch
from tests.transport import samples


def rows(tensor):
    """A row of bytes for each element."""
    return samples.element_bytes(tensor).reshape(-1, tensor.itemsize).cpu()


def versions(rng, shape, dtype, share, device="cpu"):
    """Two tensors at odd addresses, in which about that share of the elements differ by one bit."""
    size, count = dtype.itemsize, whole(shape).numel
    old = samples.noise(count * size, rng.randrange(1 << 30))
    new, draw = old.clone(), np.random.default_rng(rng.randrange(1 << 30))
    at = np.flatnonzero(draw.random(count) < share)
    new.numpy()[at * size + draw.integers(size, size=len(at))] ^= 1 << rng.randrange(8)
    made = []
    for data in (old, new):
        skip = rng.choice([0, rng.randrange(16)]) * size
        padded = torch.cat([data.new_zeros(skip), data, data.new_zeros(size)]).to(device)
        made.append(padded.view(dtype)[skip // size : -1].view(shape))
    return made


def round_trip(seed, device="cpu"):
    rng = random.Random(seed)
    shape = rng.choice([[rng.randrange(1, 9) for _ in range(rng.randrange(5))], [rng.randrange(300), 257]])
    dtype = rng.choice(samples.DTYPES)
    old, new = versions(rng, shape, dtype, rng.choice([0, 0.001, 0.05, 0.2, 0.25, 0.4, 1]), device)
    expected = (rows(old) != rows(new)).any(dim=1).nonzero().view(-1).numpy()
    found = changed(old, new)
    if len(expected) > old.numel() // 4:
        assert found is None
    else:
        assert found.tolist() == expected.tolist()

    tile = Box(tuple(rng.randrange(50) for _ in shape), tuple(shape))
    box = tile
    for dim, size in enumerate(shape):
        if size and rng.random() < 0.5:
            start = rng.randrange(size)
            box = box.along(dim, tile.offset[dim] + start, tile.offset[dim] + rng.randint(start + 1, size))
    before, after = (rows(t).view(*shape, dtype.itemsize)[box.slices(tile)].reshape(-1) for t in (old, new))
    delta = encode(expected, new, tile, box)
    assert (delta == b"") == torch.equal(before, after)
    guard = torch.full((16,), 7, dtype=torch.uint8)
    memory = torch.cat([guard, before, guard]).to(device)
    piece = memory.view(dtype)[16 // dtype.itemsize : -16 // dtype.itemsize].view(box.shape)
    for _ in range(2):
        patch(delta, piece)
        assert torch.equal(memory.cpu(), torch.cat([guard, after, guard]))
    assert (
        checksum(piece)
        == checksum(new[box.slices(tile)])
        == xxhash.xxh3_64_intdigest(after.numpy().tobytes())
    )


def test_any_piece_of_any_tile_is_patched_exactly_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(round_trip, range(400)))


def test_bits_are_compared_and_not_values():
    old = torch.tensor([0.0, float("nan"), float("nan"), *range(9)])
    new = old.clone()
    new[0] = -0.0
    new.view(torch.int32)[2] += 1
    assert changed(old, new).tolist() == [0, 2]


def test_memory_that_is_not_aligned_to_its_elements():
    old, new = (torch.frombuffer(bytearray(4003), dtype=torch.float32, offset=3) for _ in range(2))
    new.numpy()[[5, 999]] = 2
    patch(encode(changed(old, new), new, whole([1000]), whole([1000])), old)
    assert old.numpy().tobytes() == new.numpy().tobytes()


def test_a_checksum_ignores_strides_and_sees_pending_conjugation():
    wide = torch.randn(1500, 1500).T  # several chunks
    lazy = torch.randn(5, dtype=torch.complex64).conj()
    for tensor in (wide, lazy, lazy.imag, torch.ones(1).expand(9), torch.nn.Parameter(torch.ones(3))):
        assert checksum(tensor) == xxhash.xxh3_64_intdigest(tensor.numpy(force=True).tobytes())


def test_tensors_that_do_not_fit_are_refused():
    tensor, box = torch.zeros(4, 4), whole([4, 4])
    with pytest.raises(ValueError, match="cannot compare"):
        changed(tensor, tensor.int())
    with pytest.raises(ValueError, match="contiguous"):
        patch(b"", tensor.T)
    with pytest.raises(ValueError, match="not part of"):
        encode(np.array([1]), tensor, box, box.along(0, 2, 5))


def test_a_mangled_delta_is_refused_or_still_right():
    rng = random.Random(0)
    old, new = versions(rng, [9000], torch.bfloat16, 0.05)
    delta, refused = encode(changed(old, new), new, whole([9000]), whole([9000])), 0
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
        assert torch.equal(rows(piece), rows(expected))
    assert refused > 1400


@pytest.mark.parametrize(
    ("header", "planes"),
    [
        ([1, 1], bytes([100, 1])),  # one past the end
        ([1, 1], bytes([60, 60, 1, 1])),
        ([8, 1], bytes([5, 255, *[0, 255] * 7, 1, 1])),  # a gap that wraps around
        ([1, 2], bytes([0, 1, 1])),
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
