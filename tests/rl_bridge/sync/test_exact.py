"""Every destination element gets the published bits, whatever the layouts, dtypes and strides."""

import contextlib
import itertools
import random

import pytest
import torch
from torch import nn

from resilience import LayoutError, split
from resilience._transfer import fetcher
from rl_bridge import Shard, blocking
from transport._runtime.tensors import DTYPES

BACKENDS = ["shm", "tcp"]


def noise(shape, dtype, generator):
    raw = torch.randint(0, 2 if dtype is torch.bool else 256, (*shape, dtype.itemsize), generator=generator)
    return raw.to(torch.uint8).view(dtype).squeeze(-1)


def raw(tensor):
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return (
        torch.view_as_real(tensor).view(torch.int64)
        if tensor.itemsize == 16
        else tensor.view(integers[tensor.itemsize])
    )


@contextlib.contextmanager
def job(url, destinations, trainers=1, **options):
    """Yields a function that publishes one mapping for each trainer rank and syncs every generator rank."""
    backend = options.pop("backend", "auto")
    with contextlib.ExitStack() as stack:
        subscribers = [
            stack.enter_context(blocking.Subscriber(url, w, group="g", rank=r, world_size=len(destinations)))
            for r, w in enumerate(destinations)
        ]
        publishers = [
            stack.enter_context(
                blocking.Publisher(url, rank=r, world_size=trainers, backend=backend, **options)
            )
            for r in range(trainers)
        ]
        versions = itertools.count(1)

        def sync(*sources):
            version = next(versions)
            updates = [p.publish(w, version=version) for p, w in zip(publishers, sources, strict=True)]
            assert [subscriber.sync(timeout=20) for subscriber in subscribers] == [version] * len(subscribers)
            return sum(update.wait(20).bytes_sent for update in updates)

        sync.subscribers = subscribers
        yield sync


def partition(shape, rng):
    """A random tiling, as (offset, shape) pairs. Some tiles are empty."""
    cuts = [
        itertools.pairwise(sorted([0, n, *(rng.randint(0, n) for _ in range(rng.randint(0, 2)))]))
        for n in shape
    ]
    return [
        (tuple(a for a, _ in spans), tuple(b - a for a, b in spans)) for spans in itertools.product(*cuts)
    ]


def strided(shape, dtype, rng, generator):
    """A view with random strides, and the larger tensor that it lies in."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.randint(1, 2) for _ in shape]
    base = noise([shape[d] * steps[d] + 1 for d in order], dtype, generator)
    index = tuple(slice(1, None, step) for step in steps)
    return base.permute([order.index(d) for d in range(len(shape))])[index], base


def cut(tensor, offset, shape):
    return tensor[tuple(slice(o, o + n) for o, n in zip(offset, shape, strict=True))]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(6))
def test_random_layouts_match_the_full_tensors_and_nothing_else_is_written(url, backend, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    trainers, generators = rng.randint(1, 4), rng.randint(1, 3)
    specs = {
        name: ([rng.randint(0 if rng.random() < 0.1 else 1, 9) for _ in range(rng.randint(0, 3))], dtype)
        for name, dtype in DTYPES.items()
    }
    held = [{} for _ in range(trainers)]
    wanted, bases = [{} for _ in range(generators)], []
    for name, (shape, dtype) in specs.items():
        for offset, size in partition(shape, rng):
            for rank in rng.sample(range(trainers), rng.randint(1, trainers)):
                held[rank].setdefault(name, []).append(
                    Shard(strided(size, dtype, rng, generator)[0], shape, offset)
                )
        for rank in range(generators):
            for offset, size in [rng.choice(partition(shape, rng)) for _ in range(2)]:  # these may overlap
                view, base = strided(size, dtype, rng, generator)
                wanted[rank].setdefault(name, []).append(Shard(view, shape, offset))
                bases.append((name, wanted[rank][name][-1], base))

    with job(url, wanted, trainers, backend=backend) as sync:
        a, b = ({name: noise(*spec, generator) for name, spec in specs.items()} for _ in range(2))
        for tensors in a, b, a:
            for name, shards in itertools.chain(*(rank.items() for rank in held)):
                for shard in shards:
                    raw(shard.tensor).copy_(raw(cut(tensors[name], shard.offset, shard.tensor.shape)))
            expected = []
            for name, shard, base in bases:
                copy, view = raw(base).clone(), raw(shard.tensor)
                inside = copy.as_strided(view.shape, view.stride(), view.storage_offset())
                inside.copy_(raw(cut(tensors[name], shard.offset, shard.tensor.shape)))
                expected.append(copy)
            sync(*held)
            for (name, _, base), copy in zip(bases, expected, strict=True):
                assert torch.equal(raw(base), copy), name
        assert [s.statistics().plans_made for s in sync.subscribers] == [1] * generators


def test_a_kept_view_has_the_same_address_and_the_new_values(url):
    model = nn.Linear(4, 3)
    view, address = model.weight.data[1], model.weight.data_ptr()
    with job(url, [model]) as sync:
        for value in 1.0, 2.0, 1.0:
            sync({"weight": torch.full((3, 4), value), "bias": torch.zeros(3)})
            assert view.tolist() == [value] * 4
            assert model.weight.data_ptr() == address


def test_a_parameter_that_was_replaced_is_followed(url):
    model = nn.Linear(2, 2, bias=False)
    with job(url, [model]) as sync:
        sync({"weight": torch.ones(2, 2)})
        old, model.weight.data = model.weight.data, torch.zeros(2, 2)
        sync({"weight": torch.full((2, 2), 2.0)})
    assert (model.weight.sum().item(), old.sum().item()) == (8, 4)


def test_tensors_made_in_inference_mode_are_written(url):
    with torch.inference_mode():
        w = torch.zeros(3)
    with job(url, [{"w": w}]) as sync:
        sync({"w": torch.ones(3, requires_grad=True)})
    assert w.tolist() == [1, 1, 1]


def test_a_change_of_only_a_buffer_arrives(url):
    trainer, generator = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    with job(url, [generator]) as sync:
        sync(trainer)
        trainer(torch.randn(8, 3))
        sync(trainer)
    assert torch.equal(generator.running_mean, trainer.running_mean)
    assert generator.num_batches_tracked == 1


def test_an_fp32_router_among_narrowed_weights_arrives_bit_for_bit(url):
    source = {"router": torch.tensor([1 + 2**-12]), "w": torch.randn(100), "steps": torch.tensor(2**40)}
    target = {"router": torch.zeros(1), "w": torch.zeros(100, dtype=torch.bfloat16), "steps": torch.tensor(0)}
    with job(url, [target], dtype=lambda name: None if name == "router" else torch.bfloat16) as sync:
        assert sync(source) == 4 + 200 + 8
    assert target["router"].item() == 1 + 2**-12
    assert torch.equal(target["w"], source["w"].bfloat16())
    assert target["steps"] == 2**40


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_destination_decides_the_cast(url, backend, dtype):
    source, target = torch.randn(50, 3), torch.zeros(3, 50, dtype=dtype).t()
    with job(url, [{"w": target}], backend=backend) as sync:
        sync({"w": source})
    assert torch.equal(raw(target), raw(source.to(dtype)))


def test_a_lazy_conjugate_arrives_as_its_values(url):
    source, target = torch.randn(4, dtype=torch.complex64), torch.zeros(2, 4, dtype=torch.complex64)
    with job(url, [{"plain": target[0], "conjugate": target[1]}]) as sync:
        sync({"plain": source, "conjugate": source.conj()})
    assert torch.equal(target, torch.stack([source, source.conj()]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("piece_bytes", [4, 100, 1 << 30])
def test_a_fused_pair_is_the_same_at_any_piece_size(url, backend, piece_bytes, monkeypatch):
    monkeypatch.setattr(fetcher.planner, "PIECE_BYTES", piece_bytes)
    source, fused = (
        {"gate": torch.randn(10, 6), "up": torch.randn(10, 6)},
        [torch.zeros(10, 6) for _ in range(2)],
    )
    wanted = [
        {
            name: Shard(half, (10, 6), (5 * rank, 0))
            for name, half in zip(source, fused[rank].chunk(2), strict=True)
        }
        for rank in range(2)
    ]
    with job(url, wanted, backend=backend) as sync:
        sync(source)
    for rank in range(2):
        assert torch.equal(fused[rank], torch.cat([source[name][5 * rank :][:5] for name in ("gate", "up")]))


def test_replicated_kv_heads_go_from_eight_ranks_to_four(url):
    q, k, norm = torch.randn(8 * 4, 16), torch.randn(2 * 4, 16), torch.randn(4)

    def layout(q, k, norm, rank, degree):
        rows, head = split(32, degree)[rank], rank * 2 // degree
        return {
            "q": Shard(q[rows.start : rows.stop].clone(), q.shape, (rows.start, 0)),
            "k": Shard(k[4 * head : 4 * head + 4].clone(), k.shape, (4 * head, 0)),
            "k_norm": norm.clone(),
        }

    wanted = [layout(q * 0, k * 0, norm * 0, rank, 4) for rank in range(4)]
    with job(url, wanted, trainers=8) as sync:
        sent = sync(*(layout(q, k, norm, rank, 8) for rank in range(8)))
    for rank, got in enumerate(wanted):
        assert torch.equal(got["q"].tensor, q.view(8, 4, 16)[2 * rank : 2 * rank + 2].flatten(0, 1))
        assert torch.equal(got["k"].tensor, k.view(2, 4, 16)[rank // 2])
        assert torch.equal(got["k_norm"], norm)
    assert sent == q.nbytes + 2 * k.nbytes + 4 * norm.nbytes


@pytest.mark.parametrize("backend", BACKENDS)
def test_tied_bytes_travel_once_for_each_receiver(url, backend):
    table, tied = torch.randn(9, 4), torch.zeros(9, 4)
    wanted = [
        {"embed": tied, "head": tied},
        {"head": torch.zeros(9, 4)},
        {"embed": torch.zeros(9, 4), "head": torch.zeros(9, 4)},
    ]
    with job(url, wanted, backend=backend) as sync:
        assert sync({"embed": table, "head": table}) == 3 * table.nbytes
    assert all(torch.equal(tensor, table) for rank in wanted for tensor in rank.values())


def test_a_tied_destination_takes_one_name_or_two_equal_ones_but_not_two_that_differ(url):
    tied, ones = torch.zeros(4), torch.ones(4)
    with job(url, [{"embed": tied, "head": tied}]) as sync:
        sync({"head": ones})
        assert tied.tolist() == [1] * 4
        sync({"embed": ones * 2, "head": ones * 2})
        with pytest.raises(LayoutError, match="ties 'head' to 'embed'"):
            sync({"embed": ones * 3, "head": ones * 4})
    assert tied.tolist() == [2] * 4


def test_the_trainer_may_change_its_layout_between_versions(url):
    source, target = torch.randn(6, 6), torch.zeros(6, 6)
    with job(url, [{"w": target}], trainers=2) as sync:
        for dim in 0, 1, 0:
            source += 1
            sync(
                *(
                    {"w": Shard(half, (6, 6), (3 * r * (1 - dim), 3 * r * dim))}
                    for r, half in enumerate(source.chunk(2, dim))
                )
            )
            assert torch.equal(target, source)
