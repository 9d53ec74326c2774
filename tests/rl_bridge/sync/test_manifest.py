"""A generator is checked against all that was published, whichever holders serve it."""

import contextlib
import random
import threading

import pytest
import torch
from torch import nn

from resilience import split
from rl_bridge import LayoutError, Shard
from rl_bridge.blocking import Coordinator, Publisher, Subscriber
from tests.procs import times_out_saying, until
from tests.rl_bridge.tools.inspect.commands import differences
from transport._runtime import inject


@contextlib.contextmanager
def trainer(url, world_size, **options):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Publisher(url, rank=rank, world_size=world_size, linger=2, **options))
            for rank in range(world_size)
        ]


def publish(ranks, weights, version):
    return [rank.publish(own, version) for rank, own in zip(ranks, weights, strict=True)]


def leave(member):
    member.__exit__(None, None, None)


@pytest.mark.parametrize("snapshot", [True, False])
def test_copies_are_compared_in_full_at_first_and_by_a_sample_later(url, snapshot):
    right = {"small": torch.ones(3), "w": torch.randn(600, 500)}
    one_off = right | {"w": right["w"].clone()}
    one_off["w"][1, 2] += 1
    weights, in_full = {name: torch.zeros_like(tensor) for name, tensor in right.items()}, []
    with (
        Subscriber(url, weights, group="g") as subscriber,
        trainer(url, 3, snapshot=snapshot) as ranks,
        inject("replicas.compare", in_full.append),
    ):
        for version in 1, 2:
            update = publish(ranks, [right, right, one_off], version)[0]
            with pytest.raises(LayoutError, match=r"different values of 'w'.*trainer rank 0.*trainer rank 2"):
                subscriber.sync(version, timeout=10)
            assert "'w'" in update.wait(10).dropped["g"]
        assert not weights["w"].any()
        for version in 3, 4, 5:
            publish(ranks, [right] * 3, version)
            assert subscriber.sync(version, timeout=10) == version
        assert in_full == [1, 2, 3]
        for version, name in enumerate(right, 6):
            publish(ranks, [right, right | {name: right[name] * 2}, right], version)
            with pytest.raises(LayoutError, match=f"different values of '{name}'.*trainer rank 1"):
                subscriber.sync(version, timeout=10)
    assert all(torch.equal(weights[name], right[name]) for name in right)


def test_a_mended_version_is_waited_for_while_it_is_compared(url):
    with Subscriber(url, {"w": torch.zeros(2)}) as subscriber, trainer(url, 2) as ranks:
        publish(ranks, [{"w": torch.zeros(2)}, {"w": torch.ones(2)}], 1)
        with pytest.raises(LayoutError):
            subscriber.sync(timeout=10)
        may_compare = threading.Event()
        with inject("replicas.checksums", lambda: may_compare.wait(30)):
            update = publish(ranks, [{"w": torch.ones(2)}] * 2, 2)[0]
            times_out_saying("still being compared", update.wait)
            threading.Timer(0.2, may_compare.set).start()
            assert subscriber.sync(timeout=10) == 2


def test_shards_that_overlap_must_agree_and_a_tensor_that_nobody_takes_need_not(url):
    def rows(start, stop, value):
        return {"w": Shard(torch.full((stop - start, 2), value), (6, 2), (start, 0)), "step": torch.rand(1)}

    weights = {"w": torch.zeros(6, 2)}
    with Subscriber(url, weights) as subscriber, trainer(url, 2) as ranks:
        publish(ranks, [rows(0, 4, 1.0), rows(3, 6, 1.0)], 1)
        subscriber.sync(timeout=10)
        publish(ranks, [rows(0, 4, 2.0), rows(3, 6, 3.0)], 2)
        with pytest.raises(LayoutError, match=r"'w': \[3:4, 0:2\]"):
            subscriber.sync(timeout=10)
    assert weights["w"].eq(1).all()


def test_buffers_may_differ_and_all_come_from_the_first_rank(url):
    model, *replicas = [nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(4))) for _ in range(4)]
    in_full = []
    with (
        Subscriber(url, model, domain="b") as subscriber,
        Publisher(url, rank=0, world_size=3, domain="a") as first,
        Publisher(url, rank=1, world_size=3, domain="b") as second,
        Publisher(url, rank=2, world_size=3, domain="b") as third,
        inject("replicas.compare", in_full.append),
    ):
        for version in range(4):
            for replica in replicas if version else ():
                for layer in replica:  # one by one: behind another norm, statistics can be equal by chance
                    layer(torch.randn(8, 4))
            publish([first, second, third], replicas, version)
            subscriber.sync(timeout=10)
            torch.testing.assert_close(model.state_dict(), replicas[0].state_dict(), rtol=0, atol=0)
    assert in_full == [0, 1]


@pytest.mark.parametrize("gone", [None, 0, 1])
def test_a_tie_is_checked_across_domains_and_after_a_stage_has_left(url, gone):
    tied = torch.zeros(4)
    with (
        Publisher(url, rank=0, world_size=2, domain="a") as first,
        Publisher(url, rank=1, world_size=2, domain="b") as second,
    ):
        publish([first, second], [{"embed": torch.full((4,), 1.0)}, {"head": torch.full((4,), 2.0)}], 1)
        if gone is not None:
            leave([first, second][gone])
        with (
            Subscriber(url, {"embed": tied, "head": tied}, domain="b") as subscriber,
            pytest.raises(LayoutError, match=r"ties 'head' to 'embed'"),
        ):
            subscriber.sync(timeout=10)
    assert not tied.any()


def test_a_tie_that_only_one_stage_has_follows_its_deltas(url):
    shared, wanted = torch.randn(300, 300), {"embed": torch.zeros(300, 300), "head": torch.zeros(300, 300)}
    with Subscriber(url, wanted, backend="tcp") as subscriber, trainer(url, 2, delta=True) as ranks:
        for version in range(3):
            shared[version, 5] += 1
            top = {"head": Shard(shared[:100], (300, 300), (0, 0))}
            publish(ranks, [{"embed": shared, "head": shared}, top], version)
            subscriber.sync(timeout=10)
            assert all(torch.equal(tensor, shared) for tensor in wanted.values())


def test_a_misspelt_name_is_found_across_domains_and_with_only_a_generator_left(url):
    def refused():
        with (
            Subscriber(url, {"wieght": torch.zeros(2)}, domain="b") as subscriber,
            pytest.raises(LayoutError, match=r"'wieght'; the nearest names are \['weight'"),
        ):
            subscriber.sync(timeout=10)

    with Subscriber(url, {"other": torch.zeros(2)}) as holder:
        with (
            Publisher(url, rank=0, world_size=2, domain="a") as first,
            Publisher(url, rank=1, world_size=2, domain="b") as second,
        ):
            update = publish([first, second], [{"weight": torch.ones(2)}, {"other": torch.ones(2)}], 1)[0]
            holder.sync(timeout=10)
            update.wait(10)
            refused()
        refused()


@pytest.mark.parametrize("elastic", [False, True])
def test_a_subscriber_renames_its_destinations_and_leaves_some_alone(url, elastic):
    text = nn.Linear(2, 2)
    model = nn.ModuleDict({"language": nn.Linear(2, 2), "visual": nn.Linear(2, 2, device="meta")})
    weights, rename = (lambda view: model) if elastic else model, {"language": "model", "visual": None}
    with Subscriber(url, weights, rename=rename) as subscriber, Publisher(url) as publisher:
        publisher.publish({"model": text}, 1)
        assert subscriber.sync(timeout=10) == subscriber.sync(min_version=1, timeout=10) == 1
        assert differences(url) == {}
    torch.testing.assert_close(model["language"].state_dict(), text.state_dict(), rtol=0, atol=0)


E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize(
    ("published", "wanted"),
    [
        ({"l.weight": E4, "l.weight_scale": torch.float32}, {"l.weight": torch.bfloat16}),
        ({"l.weight": E4, "unguessable": torch.float32}, {"l.weight": torch.float32}),
        ({"l.weight": torch.bfloat16}, {"l.weight": E4}),
        ({"l.weight": E4}, {"l.weight": E5}),
        ({"l.weight": E4, "l.weight_scale": torch.float32}, {"l.weight": E4}),
        ({"l.weight": torch.int8, "l.scale": torch.float32}, {"l.weight": torch.int8}),
        ({"l.up_blocks": torch.uint8, "l.up_scales": torch.uint8}, {"l.up_blocks": torch.uint8}),
    ],
)
def test_quantised_values_never_go_without_their_scales(url, published, wanted):
    def tensors(dtypes, value):
        return {name: torch.full((2, 2), value).to(dtype) for name, dtype in dtypes.items()}

    whole = tensors(published, 0.0)
    with (
        Subscriber(url, tensors(wanted, 0.0)) as lacking,
        Subscriber(url, whole) as fitting,
        Publisher(url) as publisher,
    ):
        publisher.publish(tensors(published, 2.0), 1)
        with pytest.raises(LayoutError, match="scales"):
            lacking.sync(timeout=10)
        fitting.sync(timeout=10)
    assert all(tensor.float().eq(2).all() for tensor in whole.values())


def test_a_publisher_does_not_narrow_to_a_quantised_type(url):
    with pytest.raises(LayoutError, match="fp8="):
        Publisher(url, dtype=E4)


# Random jobs. What must happen is worked out from the full tensors alone.

NAMES, SHAPE = "abcd", (6, 4)
DOMAINS = [None, "x", "y"]


def draw_trainer(rng):
    """Each rank's weights, and the values of each name: None where the ranks disagree."""
    stages, degree, replicas = rng.choice([(1, 1, 2), (1, 2, 2), (2, 1, 1), (2, 1, 2), (2, 2, 1), (1, 1, 3)])
    dtype = rng.choice([torch.float32, torch.bfloat16])
    full = {name: torch.randn(SHAPE).to(dtype) for name in NAMES[: rng.choice([3, 4, 4])]}
    full["b"] = rng.choice([full["b"], full["a"], full["a"].clone()])
    homes = {name: rng.sample(range(stages), rng.choice([1, 1, stages])) for name in full}
    ranks = []
    for _ in range(replicas):
        dim = rng.randrange(2)
        for stage in range(stages):
            for span in split(SHAPE[dim], degree):
                offset = (span.start, 0) if dim == 0 else (0, span.start)
                own = {n: t.narrow(dim, span.start, len(span)) for n, t in full.items() if stage in homes[n]}
                ranks.append({n: Shard(t, SHAPE, offset) for n, t in own.items()} | {"z": torch.ones(1)})
    name = rng.choice(sorted(full))
    if replicas > 1 and rng.random() < 0.2:
        odd = rng.choice([rank for rank in ranks if name in rank])
        changed = odd[name].tensor.clone()
        changed[-1, -1] += 1
        odd[name] = Shard(rng.choice([changed, changed.double()]), SHAPE, odd[name].offset)
        full[name] = None
    return ranks, full


def draw_generator(rng):
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.bfloat16] * 4 + [E4])
    names = rng.sample(NAMES, rng.randint(1, 4))
    weights = {name: torch.zeros(SHAPE, dtype=dtype) for name in names}
    if len(names) > 1 and rng.random() < 0.5:
        one, other = rng.choice([names[:2], "ab"])
        weights[one] = weights[other] = torch.zeros(SHAPE, dtype=dtype)
    return weights


def expectation(weights, full):
    """The values that the weights must get, or None if they must be refused."""
    expected = {}
    for name, tensor in weights.items():
        found = [full[other] for other in weights if weights[other] is tensor and other in full]
        if not found or tensor.dtype is E4 or any(values is None for values in found):
            return None
        expected[name], *others = (values.to(tensor.dtype) for values in found)
        if not all(torch.equal(expected[name], values) for values in others):
            return None
    return expected


def held(ranks, others, weights, full):
    """Whether every published tensor that the weights name can still be had."""
    for name in weights.keys() & full.keys():
        there = torch.zeros(SHAPE, dtype=torch.bool)
        for shard in (rank[name] for rank in ranks if name in rank):
            (row, column), (rows, columns) = shard.offset, shard.tensor.shape
            there[row : row + rows, column : column + columns] = True
        if not (there.all() or any(name in o and o[name].dtype == weights[name].dtype for o in others)):
            return False
    return True


def random_job(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    parts, full = draw_trainer(rng)
    with Coordinator() as coordinator, contextlib.ExitStack() as stack:

        def join(role, *args, **options):
            options |= {"domain": rng.choice(DOMAINS), "backend": rng.choice(["auto", "tcp"]), "linger": 0}
            return stack.enter_context(role(coordinator.url, *args, **options))

        def take(weights, *, available=True):
            subscriber, expected = join(Subscriber, weights), expectation(weights, full)
            refusals = LayoutError if available else (LayoutError, TimeoutError)
            try:
                subscriber.sync(timeout=10 if available or expected is None else 0.05)
            except refusals:
                assert not any(tensor.float().any() for tensor in weights.values())
                assert expected is None or not available
                return None
            assert expected is not None
            torch.testing.assert_close(weights, expected, rtol=0, atol=0)
            return subscriber

        ranks = [join(Publisher, rank=rank, world_size=len(parts)) for rank in range(len(parts))]
        publish(ranks, parts, 1)
        with Subscriber(coordinator.url, {"z": torch.zeros(1)}) as probe:
            probe.sync(timeout=10)
        holders = {
            s.group: w for w in [draw_generator(rng) for _ in range(rng.randrange(3))] if (s := take(w))
        }
        until(lambda: all(ranks[0].statistics().lags.get(group) == 0 for group in holders))
        if rng.random() < 0.5:
            gone = rng.randrange(len(ranks))
            leave(ranks[gone])
            del parts[gone]
        weights = draw_generator(rng)
        available = held(parts, holders.values(), weights, full)
        if not available and expectation(weights, full) is None:
            return "skipped"
        return "exact" if take(weights, available=available) else "refused"


def test_random_jobs_give_the_exact_weights_or_a_layout_error():
    outcomes = [random_job(seed) for seed in range(24)]
    assert min(outcomes.count("exact"), outcomes.count("refused")) > 5
