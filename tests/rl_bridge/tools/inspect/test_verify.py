"""`rl-bridge verify`: it finds each planted change, raises no false alarm, and admits what it could not compare."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import xxhash

import rl_bridge
from rl_bridge import Shard, blocking
from rl_bridge._member import checksums
from tests.gpu import rigs
from tests.procs import until
from tests.rl_bridge.actors import blank, everyone, full, part
from tests.rl_bridge.tools.inspect.commands import differences, run, verify, verify_briefly
from transport._runtime import inject


def model(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"a": (260, 300), "b": (9, 5, 7), "c": (3,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def zeros(shards, dtype=None):
    """Destinations that are views with gaps, in buffers of their own."""
    made = {}
    for name, s in shards.items():
        buffer = torch.zeros(*s.tensor.shape, 2, dtype=dtype or s.tensor.dtype)
        made[name] = Shard(buffer[..., 0], s.global_shape, s.offset)
    return made


def flip(tensor, index):
    """Change the lowest bit of one element."""
    tensor.data.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])[
        index
    ] ^= 1


@contextlib.contextmanager
def synced(url, published, wanted, trainer=None, generator=None):
    """A trainer and the group "g" at version 1, given each rank's weights."""
    with contextlib.ExitStack() as stack:
        publishers = [
            stack.enter_context(
                blocking.Publisher(url, rank=r, world_size=len(published), linger=0, **trainer or {})
            )
            for r in range(len(published))
        ]
        subscribers = [
            stack.enter_context(
                blocking.Subscriber(
                    url, weights, group="g", rank=r, world_size=len(wanted), **generator or {}
                )
            )
            for r, weights in enumerate(wanted)
        ]
        for publisher, weights in zip(publishers, published, strict=True):
            publisher.publish(weights, version=1)
        with ThreadPoolExecutor(len(wanted)) as pool:
            assert set(pool.map(lambda s: s.sync(timeout=60), subscribers)) == {1}
        yield publishers, subscribers


MODES = {
    "mapped": ({}, {}, None),
    "streamed": ({"backend": "tcp"}, {}, None),
    "narrower destination": ({}, {}, torch.bfloat16),
    "wider destination": ({}, {}, torch.float64),
    "no staging": ({"backend": "tcp"}, {"staging": False}, torch.float16),
    "no snapshot": ({"snapshot": False}, {}, None),
    "no snapshot, narrowed": ({"snapshot": False, "dtype": torch.bfloat16}, {}, torch.bfloat16),
}


@pytest.mark.parametrize("mode", MODES)
def test_one_changed_bit_is_found_through_resharding(url, mode):
    trainer, generator, dtype = MODES[mode]
    chance, tensors = random.Random(mode), model()
    tensors["a"][::7, ::3] = torch.nan
    published = [part(tensors, r, 2, {"a": 0, "b": 1}) for r in range(2)]
    wanted = [zeros(part(tensors, r, 3, {"a": 1, "b": 2}), dtype) for r in range(3)]
    with synced(url, published, wanted, trainer, generator):
        assert differences(url) == {}
        rank, other = chance.sample(range(3), 2)
        for r, name in (rank, "b"), (rank, "c"), (other, "b"):
            tensor = wanted[r][name].tensor
            flip(tensor, tuple(map(chance.randrange, tensor.shape)))
        wanted[other]["a"].tensor[0, -wanted[other]["a"].offset[1] % 3] = 1.0  # in place of a NaN
        assert differences(url) == {("g", rank): ["b", "c"], ("g", other): ["a", "b"]}


def test_the_text_names_the_tensor_and_the_rank_and_no_weights_move(url):
    name = "w\x1b[2J\n[bold]"
    weights = {name: torch.zeros(3000, 1000), "scalar": torch.zeros(()), "empty": torch.zeros(0, 4)}
    published = {key: torch.rand_like(tensor) for key, tensor in weights.items()}
    with synced(url, [published], [weights]) as ((publisher,), _):
        sent = publisher.statistics().bytes_sent
        assert run("verify", url).stdout.splitlines()[0] == "ok          rank 0 of group 'g' holds version 1"
        weights[name][[-1, -2]] = weights[name][[-2, -1]]  # the same values, in other places
        result = run("verify", url)
        assert publisher.statistics().bytes_sent == sent
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        r"DIFFERS     rank 0 of group 'g': 'w\x1b[2J\n[bold]' is not version 1",
        "differs: 0 of 1 generator ranks match what was published",
    ]


@pytest.mark.parametrize(("tied_there", "tied_here"), list(itertools.product([True, False], repeat=2)))
def test_tied_weights(url, tied_there, tied_here):
    there, here = torch.rand(40, 8), torch.zeros(40, 8)
    published = {"embed": there, "head": there if tied_there else there.clone()}
    wanted = {"embed": here, "head": here if tied_here else here.clone()}
    with synced(url, [published], [wanted]):
        assert differences(url) == {}
        flip(wanted["head"], (39, 7))
        assert differences(url) == {("g", 0): ["embed" if tied_here else "head"]}


def test_copies_that_differ_where_no_sample_looks_are_found(url):
    tensors, wanted = {"w": torch.ones(600, 500)}, {"w": torch.zeros(600, 500)}
    with synced(url, [tensors] * 3, [wanted]) as (publishers, (subscriber,)):
        assert differences(url) == {}
        for version, odd in enumerate(publishers[1:], 2):
            for publisher in publishers:
                tensors["w"][1, 2] = 2.0 if publisher is odd else 1.0
                publisher.publish(tensors, version)
            subscriber.sync(timeout=20)
            assert differences(url) == {("g", 0): ["w"]}
        assert "their copies differ" in run("verify", url).stdout


def test_fp8_values_and_scales(url):
    tensors, name = {"mlp.up_proj.weight": torch.randn(300, 260)}, "mlp.up_proj.weight"
    wanted = [rl_bridge.fp8_destinations(zeros(part(tensors, r, 2, {name: 1}))) for r in range(2)]
    with synced(url, [tensors], wanted, {"fp8": True}):
        assert wanted[0][name].tensor.dtype == torch.float8_e4m3fn
        assert differences(url) == {}
        flip(wanted[0][name].tensor, (299, 0))
        flip(wanted[1][name + "_scale_inv"].tensor, (0, 0))
        assert differences(url) == {("g", 0): [name], ("g", 1): [name + "_scale_inv"]}


def test_lora_merged_and_as_an_adapter(url):
    import peft

    def base():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(16, 16))

    def adapted():
        return peft.get_peft_model(
            base(), peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        )

    trained, served = adapted(), adapted()
    factor = served.base_model.model[0].lora_B["default"].weight
    factor.data.zero_()
    with synced(url, [trained], [served], {"lora": "adapter"}):
        assert differences(url) == {}
        flip(factor, (15, 1))
        ((name,),) = differences(url).values()
        assert "lora_B" in name
    served = base()
    with synced(url, [trained], [served]):
        assert differences(url) == {}
        served.load_state_dict(base().state_dict())
        assert differences(url) == {("g", 0): ["0.weight"]}


def test_a_replaced_parameter_is_read_and_not_the_memory_that_was_written(url):
    served = torch.nn.Linear(8, 8)
    with synced(url, [torch.nn.Linear(8, 8)], [served]):
        served.weight.data = served.weight.data.clone()
        assert differences(url) == {}
        served.weight.data = served.weight.data + 1
        assert differences(url) == {("g", 0): ["weight"]}
        served.half()
        assert "changed in name, shape, dtype" in verify_briefly(url)["ranks"][0]["reason"]


def test_weights_that_must_not_be_read_are_not(url):
    weights = {"w": torch.zeros(100)}
    with synced(url, [{"w": torch.ones(100)}], [weights]):
        weights["w"].untyped_storage().resize_(0)
        assert "has been freed" in verify_briefly(url)["ranks"][0]["reason"]
    with synced(url, [{"w": torch.ones(100)}], [{"w": torch.zeros(100)}], generator={"serve": False}):
        found = verify_briefly(url)
    assert found["verdict"] == "unverified"
    assert "serve=False" in found["ranks"][0]["reason"]


def test_a_lagging_generator_is_compared_with_its_own_version_while_the_trainer_has_it(url):
    weights = zeros(part(model(), 0, 1, {}))
    with synced(url, [model(1)], [weights]) as ((publisher,), _):
        publisher.publish(model(2), version=2)
        found = verify(url)
        assert (found["verdict"], found["ranks"][0]["versions"]) == ("ok", [1])
        for version in range(3, 20):
            publisher.publish(model(version), version=version)
        found = verify_briefly(url)
        assert (found["verdict"], found["ranks"][0]["reason"]) == (
            "unverified",
            "the trainer no longer has version 1",
        )


def test_a_trainer_without_a_snapshot_that_has_stepped_on_is_no_reference(url):
    tensors = model()
    with synced(url, [tensors], [zeros(part(tensors, 0, 1, {}))], {"snapshot": False}):
        tensors["b"].add_(1)
        found = verify_briefly(url)
    assert found["verdict"] == "unverified"
    assert "trainer rank 0: it keeps no snapshot" in found["ranks"][0]["reason"]


def test_nothing_to_compare_is_not_ok(url):
    assert verify(url)["reasons"] == ["the job has no generators", "the job has no trainer"]
    with blocking.Subscriber(url, blank(), group="g") as subscriber:
        with blocking.Publisher(url, linger=0) as publisher:
            assert verify_briefly(url)["ranks"][0]["reason"] == "it has applied no version"
            publisher.publish(full(1), version=1)
            subscriber.sync(timeout=30)
            with blocking.Subscriber(url, blank(0, 2), group="half", world_size=2):
                assert verify_briefly(url)["reasons"] == ["group 'half' lacks ranks"]
        found = verify(url)
        assert (found["verdict"], found["reasons"]) == ("unverified", ["the job has no trainer"])
        with blocking.Publisher(url, linger=0) as publisher:
            publisher.publish(full(1, salt=1), version=1)  # the same number, in another run
            found = verify_briefly(url)
            assert found["verdict"] == "unverified"
            assert "earlier run" in found["ranks"][0]["reason"]


def test_a_job_that_cannot_be_reached_is_not_a_difference():
    with blocking.Coordinator() as coordinator:
        gone = coordinator.url
    result = run("verify", gone, "--timeout", 0.2)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (3, "", 1)


@pytest.mark.parametrize("side", ["generator", "trainer"])
def test_memory_that_is_overwritten_while_it_is_read_raises_no_alarm(url, side):
    weights = zeros(part(model(), 0, 1, {}))
    with synced(url, [model(1)], [weights]) as ((publisher,), (subscriber,)):
        here, landed = weights["b"].tensor, []

        def overwrite(view):
            mine = (view.data_ptr() == here.data_ptr()) == (side == "generator")
            if view.shape == here.shape and mine and not landed:
                landed.append(before := view.clone())
                for version in range(2, 100):
                    publisher.publish(model(version), version=version)
                    subscriber.sync(version, timeout=30)
                    if not torch.equal(view, before):
                        landed.append(version)
                        break

        with inject("checksum.reading", overwrite):
            found = verify(url)
    assert found["verdict"] == "ok"
    assert found["ranks"][0]["versions"][-1] == landed[1]


def test_processes_that_sync_without_a_pause_and_one_that_is_frozen(cluster):
    trainers, ranks = cluster.trainers(2, mib=8, lease=60), cluster.group("g", 2, mib=8, lease=60)
    stop = threading.Event()

    def step(version):
        everyone(trainers, "publish", version)
        everyone(ranks, "sync", version)
        return not stop.is_set()

    step(0)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: all(map(step, itertools.count(1))))
        try:
            seen = set()
            while len(seen) < 8 and not running.done():
                found = verify(cluster.url)
                assert found["verdict"] == "ok", found
                seen.update(found["ranks"][0]["versions"])
        finally:
            stop.set()
        running.result()

    ranks[1].freeze()
    found = verify_briefly(cluster.url, 2)
    assert [rank["verdict"] for rank in found["ranks"]] == ["ok", "unverified"]
    assert found["verdict"] == "unverified"
    ranks[1].thaw()
    ranks[0].corrupt()
    trainers[1].freeze()
    found = verify_briefly(cluster.url, 2)  # what the other trainer rank holds is enough to show it
    assert [rank["verdict"] for rank in found["ranks"]] == ["differs", "unverified"]
    assert found["ranks"][1]["reason"].startswith("trainer rank 1: ")


def test_an_elastic_group_counts_again_once_it_has_resharded(cluster):
    (trainer,), ranks = cluster.trainers(lease=30), cluster.group("g", 2, elastic=True, lease=30)
    trainer.publish(1)
    everyone(ranks, "sync")
    ranks[0].kill()
    until(lambda: ranks[1].get("changes"))
    assert "its group has changed" in verify_briefly(cluster.url)["ranks"][0]["reason"]
    ranks[1].sync_at(1)
    assert differences(cluster.url) == {}


def test_a_checksum_is_that_of_the_bytes_and_is_staged_in_small_parts():
    tensor, staged = torch.rand(1500, 2000).T, []
    expected = xxhash.xxh3_64_intdigest(tensor.numpy().astype("float16").tobytes(order="C"))
    with inject("checksum.staging", lambda values: staged.append(values.nbytes)):
        assert checksums.checksum(tensor, torch.float32, torch.float16) == expected
    assert sum(staged) == tensor.nbytes
    assert max(staged) <= 4 << 20


def _on_a_gpu(parent, case, url):
    there = {name: tensor.to(case.device) for name, tensor in model().items()}
    here = {name: torch.zeros_like(tensor, dtype=torch.bfloat16) for name, tensor in there.items()}
    here["a"] = here["a"].T.contiguous().T
    with synced(url, [there], [here], {"backend": "tcp"}):
        clean = differences(url)
        flip(here["a"], (259, 0))
        here["a"].sum().item()  # wait for it
        return clean, differences(url)


@pytest.mark.parametrize("case", rigs.cases("cuda_ipc"))
def test_weights_on_a_gpu(url, spawn, case):
    assert rigs.start(spawn, case, _on_a_gpu, url).recv() == ({}, {("g", 0): ["a"]})
