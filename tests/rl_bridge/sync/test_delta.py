"""Only what changed travels, and the result is exact whatever the reader had before."""

import contextlib
import random

import pytest
import torch

from resilience import split
from resilience._layout import planner
from rl_bridge import Shard
from rl_bridge.blocking import Publisher, Subscriber
from transport._runtime import inject

SHAPES = {"a": (300, 200), "b": (41, 7, 90), "frozen": (100, 100), "scalar": ()}


def model(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in SHAPES.items()}


def step(weights, fraction):
    for name, tensor in weights.items():
        if name != "frozen":
            bits = tensor.view(torch.int16)
            bits ^= (torch.rand(tensor.shape) < fraction) * torch.randint_like(bits, 1, 1 << 15)


def shards(weights, rank, count, dim):
    result = {}
    for name, tensor in weights.items():
        offset, local = [0] * tensor.ndim, tensor
        if tensor.ndim:
            span = split(tensor.shape[dim], count)[rank]
            offset[dim], local = span.start, tensor.narrow(dim, span.start, len(span))
        result[name] = Shard(local, tensor.shape, offset)
    return result


def same(weights, expected):
    return all(
        torch.equal(weights[name].view(torch.int16), t.view(torch.int16)) for name, t in expected.items()
    )


@contextlib.contextmanager
def pair(url, **options):
    """Yields the trainer's weights, the generator's, and a sync that returns the bytes sent."""
    torch.manual_seed(0)
    source, target, versions = model(0), model(1), iter(range(1000))
    with Subscriber(url, target) as subscriber, Publisher(url, **options) as publisher:

        def sync():
            update = publisher.publish(source, version=next(versions))
            assert subscriber.sync(timeout=20) == update.version
            assert same(target, source)
            return update.wait(20).bytes_sent

        sync.skip = lambda: publisher.publish(source, version=next(versions))
        yield source, target, sync


@pytest.mark.parametrize(
    ("options", "small"),
    [
        ({"backend": "tcp", "delta": True}, True),
        ({"backend": "shm", "delta": True}, True),
        ({"backend": "ucx", "delta": True}, True),
        ({"backend": "tcp"}, True),
        ({"backend": "tcp", "delta": False}, False),
        ({"backend": "shm"}, False),
    ],
)
def test_the_mode_decides_what_travels(url, options, small):
    with pair(url, **options) as (source, _, sync):
        dense = sync()
        step(source, 0.01)
        assert (sync() < dense / 30) == small
        step(source, 1.0)
        assert sync() >= dense - source["frozen"].nbytes - 2


def test_bits_are_compared_not_values(url):
    with pair(url, backend="tcp", delta=True) as (source, _, sync):
        source["a"][0, :2] = torch.tensor([0.0, float("nan")])
        sync()
        source["a"][0, 0] = -0.0
        source["a"].view(torch.int16)[0, 1] ^= 1  # another NaN
        assert sync() < 200
        assert sync() < 100


def test_skipped_versions_and_local_changes_still_end_exact(url):
    with pair(url, backend="tcp", delta=True) as (source, target, sync):
        dense = sync()
        original = {name: tensor.clone() for name, tensor in source.items()}
        for skipped in 1, 3, 20:
            for _ in range(skipped):
                step(source, 0.002)
                sync.skip()
            target["frozen"].data.fill_(7)
            sent = sync()
            assert sent > dense / 2 if skipped == 20 else sent <= dense
        for name, tensor in original.items():
            source[name].copy_(tensor)
        sync()


def _cut(blob):
    del blob[-3:]


@pytest.mark.parametrize("damage", [("delta.encoded", _cut), ("delta.received", torch.Tensor.zero_)])
def test_a_damaged_delta_is_fetched_again_and_never_applied(url, caplog, damage):
    with pair(url, backend="tcp", delta=True) as (source, _, sync):
        dense = sync()
        step(source, 0.01)
        with inject(*damage):
            assert sync() > dense / 2
        assert "damaged" in caplog.text
        step(source, 0.01)
        assert sync() < dense / 30


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_deltas_under_random_layouts_skips_and_cuts(url, monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(planner, "PIECE_BYTES", rng.choice([3000, 50_000, 1 << 22]))
    source, count, dim = model(0), rng.randint(1, 3), rng.choice([0, -1])
    with contextlib.ExitStack() as stack:
        stack.enter_context(inject("relay.chain", lambda chain: setattr(chain, "least_bytes", 0)))
        groups = []
        layouts = [(rng.randint(1, 3), rng.choice([0, 1, -1])) for _ in range(2)]
        for name, (degree, split_on) in enumerate([*layouts, layouts[0]]):
            weights = model(name + 1)
            ranks = [
                Subscriber(
                    url, shards(weights, r, degree, split_on), group=str(name), rank=r, world_size=degree
                )
                for r in range(degree)
            ]
            groups.append((weights, [stack.enter_context(rank) for rank in ranks]))
        options = {"world_size": count, "backend": "tcp", "delta": True, "linger": 0}
        publishers = [stack.enter_context(Publisher(url, rank=r, **options)) for r in range(count)]
        copies, current = 0, []  # how many models' worth may be sent, and the groups that are up to date
        for version in range(12):
            step(source, changed := rng.choice([0, 0.001, 0.01, 0.01, 0.5]))
            for publisher in publishers:
                publisher.publish(shards(source, publisher.rank, count, dim), version=version)
            previous, current = current, []
            for weights, ranks in rng.sample(groups, rng.randint(0, 3)):
                current.append(ranks)
                copies += 0.1 if ranks in previous and changed < 0.5 else 1.05
                if rng.random() < 0.2:
                    front = rng.choice(publishers)._inner._front
                    for reader in list(front.core.serving.readers):
                        front.soon(reader.link.interrupt)
                assert [rank.sync(version, timeout=20) for rank in ranks] == [version] * len(ranks)
                assert same(weights, source)
        dense = sum(tensor.nbytes for tensor in source.values())
        assert sum(p.statistics().bytes_sent for p in publishers) < copies * dense
