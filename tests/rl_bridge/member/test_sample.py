"""A sample depends on shapes and bits alone, and sees a change to any large part of a tensor."""

import pytest
import torch

from rl_bridge._member import Sample

SHAPES = [(), (7,), (100_000,), (300, 500), (3, 200, 100), (40, 2, 1000), (70_000, 1)]


def unaligned(tensor):
    """Takes the path of tensors that are not read by address, as on a GPU."""
    memory = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return memory.view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("padding", [0, 3000])
def test_a_sample_is_the_same_in_any_memory_and_sees_each_quarter(padding):
    torch.manual_seed(0)
    tensors, others = [torch.randn(shape) for shape in SHAPES], [torch.ones(2).bfloat16()] * padding
    sample = Sample(tensors + others)
    digest = sample.digest()
    strided = [torch.stack([tensor, tensor], -1)[..., 1] for tensor in tensors]
    assert Sample(strided + others).digest() == Sample([*map(unaligned, tensors), *others]).digest() == digest
    for tensor in tensors:
        for part in (part for dim in range(tensor.ndim) for part in tensor.chunk(4, dim)):
            part.neg_()
            assert sample.digest() != digest, tensor.shape
            part.neg_()
    assert sample.digest() == digest
    tensors[3].untyped_storage().resize_(0)
    assert sample.digest() is None
