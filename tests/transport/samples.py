"""Seeded tensors that two processes can both make, and a comparison of bits that uses none of the product."""

import math
import random

import numpy as np
import torch

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")},
    key=str,
)


def noise(nbytes, seed):
    return torch.from_numpy(np.frombuffer(np.random.default_rng(seed).bytes(nbytes + 1), np.uint8)[1:].copy())


def strided(shape, dtype, seed, device="cpu"):
    """Random bits under random strides, and the bytes of the larger storage around them."""
    rng = random.Random(seed)
    strides, reach = [0] * len(shape), 1
    for dim in rng.sample(range(len(shape)), len(shape)):
        strides[dim] = reach * rng.choice([1, 1, 2]) + rng.choice([0, 0, 1])
        reach = strides[dim] * max(shape[dim], 1)
    offset = rng.randrange(3)
    storage = noise((offset + reach) * dtype.itemsize, seed)
    storage = (storage & 1 if dtype == torch.bool else storage).to(device)
    return storage.view(dtype).as_strided(shape, strides, offset), storage


def element_bytes(tensor):
    """The tensor's memory as uint8, with one more dimension for the bytes of an element."""
    size = tensor.itemsize
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
        tensor.untyped_storage(),
        tensor.storage_offset() * size,
        (*tensor.shape, size),
        (*(stride * size for stride in tensor.stride()), 1),
    )


def assert_same(got, expected):
    assert list(got) == list(expected)
    for name, tensor in got.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert torch.equal(element_bytes(tensor).cpu(), element_bytes(expected[name]).cpu()), name


def every_dtype(device):
    tensors = {}
    for index, dtype in enumerate(DTYPES):
        dense = noise(1001 * dtype.itemsize, index)
        dense = (dense & 1 if dtype == torch.bool else dense).to(device).view(dtype)
        tensors[f"{dtype}"] = dense
        tensors[f"{dtype} scalar"] = dense[5]
        tensors[f"{dtype} empty"] = dense[:0].view(2, 0, 3)
        tensors[f"{dtype} strided"] = strided((7, 11), dtype, index, device)[0]
    # Signalling and quiet NaNs with payloads, and -0.0: a copy by value changes these.
    for dtype, integer, patterns in [
        (torch.float16, torch.int16, [0x7C01, 0x7E55, -0x3FF, -(2**15)]),
        (torch.bfloat16, torch.int16, [0x7F81, 0x7FD5, -0x7F, -(2**15)]),
        (torch.float32, torch.int32, [0x7F800001, 0x7FC12345, -0x7FFFFF, -(2**31)]),
        (torch.float64, torch.int64, [0x7FF0000000000001, 0x7FF8000000012345, -1, -(2**63)]),
    ]:
        nans = torch.tensor([patterns] * 3, dtype=integer, device=device).view(dtype)
        tensors[f"{dtype} NaNs"], tensors[f"{dtype} strided NaNs"] = nans, nans.T
    return tensors


def random_layouts(seed, strides_seed, device):
    """Name → (tensor, storage). The shapes and dtypes follow from `seed` alone; one tensor spans chunks."""
    rng = random.Random(seed)
    shapes = [[rng.randrange(1, 9) for _ in range(rng.randrange(5))] for _ in range(20)]
    shapes.insert(rng.randrange(20), [rng.randrange(50, 70) for _ in range(3)])
    return {
        f"t{index}": strided(
            shape,
            rng.choice([torch.float64, torch.complex128] if math.prod(shape) > 9**4 else DTYPES),
            strides_seed * 100 + index,
            device,
        )
        for index, shape in enumerate(shapes)
    }


def many_small(device, seed=0):
    sizes = [1 + index % 97 for index in range(3000)]
    parts = noise(2 * sum(sizes), seed).to(device).view(torch.bfloat16).split(sizes)
    return {f"layer.{index}": part for index, part in enumerate(parts)}
