"""Quantised shards against transformers' quantisation of the full tensor, and the waits that they need."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import pad

from rl_bridge import LayoutError, Shard, fp8_destinations
from rl_bridge.blocking import Publisher, Subscriber
from tests.procs import times_out_saying
from transport import PeerLost
from transport._runtime import inject

FP8 = torch.float8_e4m3fn


def quantised(tensors, chosen=lambda name: True):
    """transformers takes only whole blocks, and zeros change no block's maximum."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize  # too slow for every child to import

    config = SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float")
    convert, result = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert, dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and chosen(name):
            rows, columns = tensor.shape[-2:]
            result |= convert({name: pad(tensor, (0, -columns % 128, 0, -rows % 128))})
            result[name] = result[name][..., :rows, :columns]
    return result


def wrong(destinations, expected):
    assert destinations.keys() == expected.keys()
    return [
        name
        for name, shards in destinations.items()
        for s in (shards if isinstance(shards, list) else [shards])
        if s.tensor.dtype != expected[name].dtype
        or not torch.equal(as_bytes(s.tensor), as_bytes(cut(expected[name], s.offset, s.tensor.shape).tensor))
    ]


def as_bytes(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def cut(tensor, offset, shape):
    return Shard(
        tensor[tuple(slice(o, o + n) for o, n in zip(offset, shape, strict=True))], tensor.shape, offset
    )


def rows(tensor, start, stop):
    return {"w": cut(tensor, (start, 0), (stop - start, tensor.shape[1]))}


def scattered(tensors, ranks, seed):
    """Each tensor cut on a random grid, with the cells dealt out at random."""
    rng, shares = random.Random(seed), [{} for _ in range(ranks)]
    for name, tensor in tensors.items():
        edges = [sorted({0, n, *rng.choices(range(n), k=rng.randint(0, 2))}) for n in tensor.shape]
        for at, cell in enumerate(itertools.product(*map(itertools.pairwise, edges))):
            shard = cut(tensor, [a for a, _ in cell], [b - a for a, b in cell])
            shares[rng.randrange(ranks) if at else 0].setdefault(name, []).append(shard)
    return [{**share, "norm": [cut(tensors["norm"], (0,), (9,))]} for share in shares]


def model(seed):
    torch.manual_seed(seed)
    shapes = {"w": (300, 400), "up.weight": (512, 256), "experts.down": (3, 130, 140), "norm": (9,)}
    tensors = {
        name: (torch.randn(shape) * torch.randn(shape).exp()).bfloat16() for name, shape in shapes.items()
    }
    tensors["up.weight"][128:256, :128] = 0
    return {**tensors, "w": torch.randn(400, 300).T}


@contextlib.contextmanager
def trainers(url, count, **options):
    with contextlib.ExitStack() as stack:
        options = {"world_size": count, "fp8": True, "linger": 0, **options}
        yield [stack.enter_context(Publisher(url, rank=rank, **options)) for rank in range(count)]


def together(publishers, shares, version):
    with ThreadPoolExecutor(len(publishers)) as pool:
        return list(pool.map(lambda p, share: p.publish(share, version, timeout=20), publishers, shares))


@pytest.mark.parametrize("seed", range(6))
def test_any_shards_equal_the_quantised_full_tensor(url, monkeypatch, seed):
    monkeypatch.setattr("rl_bridge._publisher.transforms.compute._HOST_TILE", 1 << 14 + seed)
    count = 1 + seed % 4
    targets = [fp8_destinations(share) for share in scattered(model(99), 2, seed + 100)]
    with (
        trainers(url, count) as publishers,
        Subscriber(url, targets[0], group="a") as first,
        Subscriber(url, targets[1], group="b") as second,
    ):
        for version in range(4):  # the layout changes half way
            full = model(version)
            together(publishers, scattered(full, count, seed + 50 * (version // 2)), version)
            assert not any(map(torch.Tensor.any, (full[name] != t for name, t in model(version).items())))
            expected = quantised(full)
            for subscriber, target in zip((first, second), targets, strict=True):
                subscriber.sync(version, timeout=20)
                assert not wrong(target, {name: expected[name] for name in target})


def test_the_default_takes_the_matrices_inside_the_layers():
    yes = [
        "model.layers.0.self_attn.q_proj.weight",
        "model.layers.0.mlp.gate_proj.weight",
        "h.0.mlp.c_fc.weight",
    ]
    no = [
        "model.embed_tokens.weight",
        "lm_head.weight",
        "model.layers.0.mlp.gate.weight",
        "transformer.wte.weight",
    ]
    weights = {name: torch.zeros(4, 4) for name in yes + no} | {"steps": torch.zeros(4, 4, dtype=torch.int32)}
    assert fp8_destinations(weights).keys() - weights.keys() == {name + "_scale_inv" for name in yes}
    assert fp8_destinations(weights, lambda name: name == no[0]).keys() - weights.keys() == {
        no[0] + "_scale_inv"
    }


def test_a_block_of_tiny_values_stays_finite(url):
    source = {"w": torch.eye(4) * 1e-37}
    target = fp8_destinations(source)
    with trainers(url, 1) as (publisher,), Subscriber(url, target) as subscriber:
        publisher.publish(source, 1)
        subscriber.sync(timeout=20)
    restored = target["w"].tensor.float() * target["w_scale_inv"].tensor
    torch.testing.assert_close(restored, source["w"], rtol=0.07, atol=0)


@pytest.mark.parametrize(
    ("dtype", "scales", "message"),
    [
        (torch.bfloat16, torch.zeros(2, 1), "destination's dtype bfloat16"),
        (torch.float8_e4m3fnuz, torch.zeros(2, 1), "destination's dtype float8_e4m3fnuz"),
        (FP8, None, "no destination for 'w_scale_inv'"),
        (FP8, torch.zeros(2, 1).bfloat16(), "not float32"),
        (FP8, Shard(torch.zeros(1, 1), (2, 1), (0, 0)), r"lacks the blocks \[1:2, 0:1\]"),
    ],
)
def test_a_destination_takes_values_and_scales_or_fails(url, dtype, scales, message):
    target = {"w": torch.zeros(200, 8, dtype=dtype)} | ({} if scales is None else {"w_scale_inv": scales})
    with trainers(url, 1) as (publisher,), Subscriber(url, target) as subscriber:
        publisher.publish({"w": torch.ones(200, 8)}, 1)
        with pytest.raises(LayoutError, match=f"{message}.*fp8_destinations"):
            subscriber.sync(timeout=20)
    assert not target["w"].float().any()


def test_only_ranks_that_share_a_block_wait_and_only_for_each_other(url):
    full = torch.randn(384, 8)
    shares = [rows(full, *span) for span in itertools.pairwise([0, 128, 256, 300, 384])]
    target = fp8_destinations({"w": full})
    with trainers(url, 4) as ranks, Subscriber(url, target) as subscriber:
        ranks[1].publish(shares[1], 1, timeout=20)
        together(ranks[2:], shares[2:], 1)
        ranks[0].publish(shares[0], 1, timeout=20)
        times_out_saying(r"have not reached it: trainer rank 3 \(timeout", ranks[2].publish, shares[2], 2)
        ranks[3].publish(shares[3], 2, timeout=20)  # with the maxima that rank 2 left
        with pytest.raises(ValueError, match="the weights have changed since"):
            ranks[2].publish(rows(full * 2, 256, 300), 2, timeout=20)
        together(ranks[:3], shares[:3], 2)
        subscriber.sync(2, timeout=20)
    assert not wrong(target, quantised({"w": full}))


def test_a_gap_in_a_block_is_named(url):
    full = torch.randn(256, 8)
    with (
        trainers(url, 2) as ranks,
        pytest.raises(LayoutError, match=r"needs \[200:256, 0:8\] of the FP8 blocks of w"),
    ):
        together(ranks, [rows(full, 0, 128), rows(full, 128, 200)], 1)


def test_ranks_that_disagree_on_the_version_are_told(url):
    shares = [rows(torch.ones(128, 8), 0, 64), rows(torch.ones(128, 8), 64, 128)]
    with trainers(url, 2) as ranks:
        together(ranks, shares, 1)
        times_out_saying("have not reached it", ranks[1].publish, shares[1], 3)
        with pytest.raises(PeerLost, match="rank 1 has gone past version 2"):
            ranks[0].publish(shares[0], 2, timeout=20)
        with pytest.raises(ValueError, match="follows an attempt at 3"):
            ranks[1].publish(shares[1], 2, timeout=20)
        together(ranks, shares, 3)


def half(parent, url, rank, lease=60):
    full = torch.arange(128 * 8.0).view(128, 8)
    with Publisher(url, rank=rank, world_size=2, fp8=True, lease=lease) as publisher:
        parent.send("entered")
        while version := parent.recv():
            publisher.publish(rows(full, 64 * rank, 64 * rank + 64), version)
            parent.send("published")


@pytest.mark.parametrize(
    ("fault", "rank", "warm"), [("kill", 0, False), ("kill", 1, True), ("freeze", 1, False)]
)
def test_a_lost_rank_ends_the_wait_and_its_successor_is_traded_with(url, spawn, fault, rank, warm):
    full, own = torch.arange(128 * 8.0).view(128, 8), 1 - rank
    share, target = rows(full, 64 * own, 64 * own + 64), fp8_destinations({"w": full})
    lease = 2 if fault == "freeze" else 60
    other = spawn(half, url, rank, lease)
    assert other.recv() == "entered"
    with (
        Publisher(url, rank=own, world_size=2, fp8=True, lease=60) as publisher,
        ThreadPoolExecutor() as pool,
    ):
        if warm:
            other.send(1)
            publisher.publish(share, 1, timeout=20)
        with inject("transform.computing", (begun := threading.Event()).set):
            waiting = pool.submit(publisher.publish, share, 2, timeout=20)
            assert begun.wait(30)
        time.sleep(0.1)
        assert not waiting.done()
        getattr(other, fault)()
        with pytest.raises(PeerLost, match=f"rank {rank}"):
            waiting.result(15)
        other.kill()
        other = spawn(half, url, rank)
        assert other.recv() == "entered"
        other.send(3)
        publisher.publish(share, 3, timeout=20)
        with Subscriber(url, target) as subscriber:
            assert subscriber.sync(3, timeout=20) == 3
    assert not wrong(target, quantised({"w": full}))
