import random

import pytest
import torch

from rl_bridge.verl._buckets import Bucket


@pytest.mark.parametrize(("nbytes", "count"), [(256, 40), (5000, 200), (1 << 22, 6000), (256, 0)])
def test_any_stream_comes_out_as_it_went_in(nbytes, count):
    rng, stream = random.Random(nbytes), []
    for number in range(count):
        shape = [rng.choice([0, 1, 3, 8, 16]) for _ in range(rng.randrange(3))]
        tensor = (torch.randn(shape) * 9).to(
            rng.choice([torch.bfloat16, torch.float64, torch.int8, torch.bool])
        )
        stream.append((f"couche é.{number}", tensor.t() if rng.random() < 0.5 else tensor))
    sending, receiving, got, ends = Bucket(nbytes, "cpu"), Bucket(nbytes, "cpu"), [], []
    for _ in sending.pack(stream):
        for name, tensor in sending.tensors.items():
            receiving.tensors[name].copy_(tensor)
        got += [(name, tensor.clone()) for name, tensor in receiving.unpack()]
        ends.append(receiving.last)
    assert ends == [False] * (len(ends) - 1) + [True]
    assert [(name, t.dtype) for name, t in got] == [(name, t.dtype) for name, t in stream]
    assert all(torch.equal(a, b) for (_, a), (_, b) in zip(got, stream, strict=True))
