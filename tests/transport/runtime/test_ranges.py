"""Range tables and checksums, against a list of every byte's offset."""

import random

import numpy as np
import pytest
import torch

from transport._runtime import Buffer, Checksum, RangeTable
from transport.backends import Payload


def random_rows(rng):
    rows, at, unit = [], 0, rng.choice([1, 2, 8])
    for _ in range(rng.randint(1, 12)):
        if not rows or rng.random() < 0.6:
            length = unit * rng.randint(1, 9)
            stride = length + unit * rng.choice([0, 0, 1, 5])
        rows.append((at, length, stride, count := rng.randint(1, 6)))
        at += count * stride + unit * rng.choice([0, 0, 3])
    if rng.random() < 0.5:
        rng.shuffle(rows)
    return rows, at


def every_offset(rows):
    return [
        at + line * stride + i for at, n, stride, count in rows for line in range(count) for i in range(n)
    ]


def test_a_table_cuts_locates_and_packs_like_the_list_of_its_bytes():
    rng = random.Random(0)
    for _ in range(150):
        rows, size = random_rows(rng)
        table, offsets = RangeTable(rows), every_offset(rows)
        assert every_offset(table.rows.tolist()) == offsets
        start, stop = sorted(rng.sample(range(len(offsets) + 1), 2))
        assert every_offset(table.cut((start, stop)).rows.tolist()) == offsets[start:stop]

        some = sorted(rng.sample(range(size), size // 3))
        found, positions = table.locate(np.array(some, np.int64))
        assert list(zip(positions, found, strict=True)) == [p for p in enumerate(offsets) if p[1] in some]
        spans = np.array(sorted(rng.sample(range(size + 4), 4))).reshape(2, 2)
        inside = [at for at, offset in enumerate(offsets) if any(a <= offset < b for a, b in spans)]
        assert [at for a, b in table.locate_spans(spans) for at in range(a, b)] == inside

        source, target, slot = Buffer(size), Buffer(size), torch.empty(64, dtype=torch.uint8)
        sent, received = Payload.of(source, table), Payload.of(target, table)
        for _ in range(2):
            source.tensor.random_(1, 256)
            target.tensor.zero_()
            for out, into in zip(sent.chunks(64), received.chunks(64), strict=True):
                out.pack(slot)
                assert torch.equal(slot[: out.nbytes], source.tensor[offsets[out.offset :][:64]])
                into.unpack(slot)
            assert torch.equal(target.tensor[offsets], source.tensor[offsets])
            assert target.tensor.count_nonzero() == len(offsets)


def test_neighbours_are_merged():
    rows = [(0, 4, 4, 2), (8, 8, 0, 1), (32, 2, 8, 3), (56, 2, 8, 2)]
    assert RangeTable(rows).rows.tolist() == [[0, 16, 16, 1], [32, 2, 8, 5]]


@pytest.mark.parametrize("parallel", [False, True])
def test_a_checksum_depends_on_the_bytes_and_their_order_but_not_on_cuts_or_alignment(parallel):
    def of(*parts):
        checksum = Checksum(parallel=parallel)
        for part in parts:
            checksum.update(part)
        return checksum.digest()

    data = torch.randint(256, (1001,), dtype=torch.uint8)
    assert of(data) == of(data[:64], data[64:]) == of(torch.cat([data[:3], data])[3:])
    changed = data.clone()
    changed[-1] ^= 128
    assert len({of(data), of(changed), of(data[64:128], data[:64], data[128:])}) == 3
