"""The model at each (run, version), as a formula that shares no code with the product."""

import functools
import math

import numpy as np
import torch

from rl_bridge import Shard

# Shape, dtype, and the dimension on which generators split it. Trainers split them all by rows.
TENSORS = {
    "rows": ((403, 256), torch.bfloat16, 0),
    "columns": ((257, 331), torch.bfloat16, 1),
    "router": ((61, 67), torch.float32, 1),
    "norm": ((131,), torch.float32, None),
    "run": ((6,), torch.int32, None),  # tells a generator which formula to check against
}
_BITS = {2: torch.int16, 4: torch.int32}
_DENSE_EVERY = 5
_SMALL = "small"


def add_small_tensors(count):
    """Each row of this one is published as a tensor of its own. Call it before anything else."""
    if count:
        TENSORS[_SMALL] = ((count, 12), torch.float32, 1)


def _rows_apart(shards):
    if whole := shards.pop(_SMALL, None):
        shape, offset = whole.global_shape[1:], whole.offset[1:]
        shards |= {f"{_SMALL}.{i}": Shard(row, shape, offset) for i, row in enumerate(whole.tensor.unbind())}
    return shards


def _local(shards, name):
    return shards[f"{_SMALL}.0"].tensor._base if name == _SMALL else shards[name].tensor


def overwrite(shards, value):
    for name in TENSORS:
        _local(shards, name).fill_(value)


def _mix(x):
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


@functools.lru_cache(maxsize=32)
def _box(name, dim, rank, world_size):
    """The offset, a key for each element, and the version (modulo 100) at which each element changes."""
    shape = TENSORS[name][0]
    index = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    offset = [0] * len(shape)
    if dim is not None:
        offset[dim], stop = (shape[dim] * r // world_size for r in (rank, rank + 1))
        index = index.take(range(offset[dim], stop), dim)
    keys = _mix(index + np.uint32(list(TENSORS).index(name) << 24))
    return offset, keys, (keys % 100).astype(np.int32)


def _values(name, dim, rank, world_size, run, version):
    """Every fifth version changes all elements, and the others 1%. Runs 2n and 2n + 1 differ in 1%."""
    dtype = TENSORS[name][1]
    _, keys, turn = _box(name, dim, rank, world_size)
    if name == "run":
        return torch.full(keys.shape, run, dtype=dtype)
    turns = np.arange(100)
    changed = np.maximum(version - (version - turns) % 100, version - version % _DENSE_EVERY)
    salts = _mix((changed + (np.where(turns == 0, 2 * run + 1, run // 2 * 2) << 20)).astype(np.uint32))
    bits = _mix(keys ^ salts[turn])
    return torch.from_numpy(bits.astype(f"i{dtype.itemsize}")).view(dtype)


def published(rank, world_size, run, version):
    shards = {}
    for name, (shape, _, _) in TENSORS.items():
        dim = int(name == _SMALL)
        values = _values(name, dim, rank, world_size, run, version)
        shards[name] = Shard(values, shape, _box(name, dim, rank, world_size)[0])
    return _rows_apart(shards)


def blank(rank, world_size):
    shards = {}
    for name, (shape, dtype, dim) in TENSORS.items():
        offset, keys, _ = _box(name, dim, rank, world_size)
        shards[name] = Shard(torch.zeros(keys.shape, dtype=dtype), shape, offset)
    return _rows_apart(shards)


def run_of(shards):
    return int(shards["run"].tensor[0])


def differences(shards, rank, world_size, run, version):
    """How many elements have the wrong bits, for each tensor that has any."""
    wrong = {}
    for name, (_, dtype, dim) in TENSORS.items():
        bits = _BITS[dtype.itemsize]
        expected = _values(name, dim, rank, world_size, run, version).view(bits).numpy()
        if count := np.count_nonzero(_local(shards, name).view(bits).numpy() != expected):
            wrong[name] = int(count)
    return wrong
