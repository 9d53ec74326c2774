"""Wrapped and sharded models in real Gloo processes, against the tensors that they were made from."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from resilience import LayoutError
from resilience._layout.boxes import whole
from rl_bridge import blocking
from rl_bridge._weights import resolve
from rl_bridge.blocking import Publisher, Subscriber
from tests.procs import Child

WORLD = 6


def serve(parent, rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=WORLD)
    while True:
        function, args = parent.recv()
        parent.send(function(*args))


@pytest.fixture(scope="module")
def on_every_rank(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    ranks = [Child(serve, rank, store, env={"GLOO_SOCKET_IFNAME": "lo"}) for rank in range(WORLD)]

    def run(function, *args):
        for rank in ranks:
            rank.send((function, args))
        return [rank.recv() for rank in ranks]

    yield run
    for rank in ranks:
        rank.kill()


@functools.cache
def mesh_of(*shape):
    """Over the first ranks; those that are left over stand outside it."""
    ranks = torch.arange(torch.Size(shape).numel()).view(shape)
    return DeviceMesh("cpu", ranks, mesh_dim_names=("a", "b", "c")[: len(shape)])


def numbered(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)


def holdings(weights, reference):
    """Checks each shard against the reference, and returns how often this rank holds each element."""
    resolved = resolve(weights)
    assert resolved.keys() == reference.keys()
    counts = {}
    for name, shards in resolved.items():
        full, count = reference[name], torch.zeros(reference[name].shape, dtype=torch.int64)
        assert shards
        for shard in shards:
            assert type(shard.tensor) in (torch.Tensor, nn.Parameter)
            assert (shard.global_shape, shard.tensor.dtype) == (full.shape, full.dtype)
            assert whole(full.shape).contains(shard.box)
            index = shard.box.slices(whole(full.shape))
            assert torch.equal(shard.tensor, full[index]), name
            count[index] += 1
        counts[name] = count.numpy()
    return counts


def copies(results):
    """How many ranks hold each tensor, which must be the same for all of its elements."""
    results = [counts for counts in results if counts is not None]
    totals = {name: set(sum(counts[name] for counts in results).flat) for name in results[0]}
    assert all(len(total) == 1 for total in totals.values()), totals
    return {name: int(total.pop()) for name, total in totals.items()}


def placed(mesh_shape):
    mesh, weights, reference = mesh_of(*mesh_shape), {}, {}
    for shape in [(1, 1, 1), (2, 5, 7), (13, 6, 3)]:
        for placements in itertools.product([Replicate(), *map(Shard, range(3))], repeat=mesh.ndim):
            replicas = torch.Size(n for n, p in zip(mesh_shape, placements, strict=True) if p.is_replicate())
            name = f"{replicas.numel()} of {shape} {placements}"
            reference[name] = numbered(*shape)
            weights[name] = distribute_tensor(reference[name], mesh, placements, src_data_rank=None)
    return holdings(weights, reference)


@pytest.mark.parametrize("mesh_shape", [(6,), (2, 3), (2, 2), (1,)], ids=str)
def test_every_placement_with_ranks_outside_the_mesh(on_every_rank, mesh_shape):
    for name, count in copies(on_every_rank(placed, mesh_shape)).items():
        assert count == int(name.split()[0]), name


def fsdp_over_tp(dp, tp):
    mesh = mesh_of(dp, tp)
    if mesh.get_coordinate() is None:
        return None
    torch.manual_seed(0)
    model = nn.ModuleDict({f"{kind}{n}": nn.Linear(n, n) for kind in "cr" for n in (1, 2, 5, 7, 12, 13)})
    reference = copy.deepcopy(model.state_dict())
    plan = {name: ColwiseParallel() if name[0] == "c" else RowwiseParallel() for name in model}
    parallelize_module(model, mesh["b"], plan, src_data_rank=None)
    for layer in model.values():
        fully_shard(layer, mesh=mesh["a"])
    assert isinstance(model["c5"].weight.placements[0], _StridedShard)
    for name in ("c5.weight", "c7.weight"):
        if (dp, tp) == (2, 2):
            assert torch.equal(model.get_parameter(name).full_tensor(), reference[name])
    holdings(model.state_dict(), reference)
    return holdings(model, reference)


@pytest.mark.parametrize(("dp", "tp"), [(2, 2), (3, 2), (2, 3)])
def test_fsdp_over_tensor_parallelism_with_uneven_rows(on_every_rank, dp, tp):
    for name, count in copies(on_every_rank(fsdp_over_tp, dp, tp)).items():
        assert count == (tp if name[0] == "r" and name.endswith("bias") else 1), name


def fsdp_over_packed_rows(dp, tp):
    """As transformers' `packed_colwise` shards a fused gate and up projection."""
    mesh, packed = mesh_of(dp, tp), _StridedShard(0, split_factor=2)
    if mesh.get_coordinate() is None:
        return None
    reference = {f"w{rows}": numbered(rows, 3) for rows in (4 * dp * tp, 6 * tp, 10 * tp)}
    model = nn.Module()
    for name, full in reference.items():
        setattr(model, name, nn.Parameter(distribute_tensor(full, mesh["b"], [packed], src_data_rank=None)))
    fully_shard(model, mesh=mesh["a"])
    other = distribute_tensor(numbered(48, 1), mesh, model.get_parameter(name).placements, src_data_rank=None)
    with pytest.raises(LayoutError, match="FSDP2 and distribute_tensor read differently"):
        resolve({"w": other})
    holdings(model.state_dict(), reference)
    return holdings(model, reference)


@pytest.mark.parametrize(("dp", "tp"), [(2, 2), (3, 2), (2, 3)])
def test_fsdp_over_a_packed_projection(on_every_rank, dp, tp):
    assert set(copies(on_every_rank(fsdp_over_packed_rows, dp, tp)).values()) == {1}


def publish_from_a_mesh(url, hybrid):
    mesh = mesh_of(2, 2)
    if mesh.get_coordinate() is None:
        return None
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7), nn.Linear(7, 3))
    if not hybrid:
        parallelize_module(
            model, mesh["b"], {"0": ColwiseParallel(), "1": ColwiseParallel(), "2": RowwiseParallel()}
        )
    fully_shard(model, mesh=mesh if hybrid else mesh["a"])
    with Publisher(url, rank=dist.get_rank(), world_size=4) as publisher:
        publisher.publish(model, version=1)
    return {name: tensor.full_tensor().tolist() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("hybrid", [False, True], ids=["fsdp+tp", "hsdp"])
def test_a_generator_gets_what_full_tensor_gives(on_every_rank, url, hybrid):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7), nn.Linear(7, 3))
    with Subscriber(url, model) as subscriber:
        expected = on_every_rank(publish_from_a_mesh, url, hybrid)[0]
        assert subscriber.sync(timeout=20) == 1
        assert subscriber.statistics().bytes_fetched == sum(p.nbytes for p in model.parameters())
    assert {name: tensor.tolist() for name, tensor in model.state_dict().items()} == expected


def interleaved():
    full = numbered(3, 25)
    tensor = distribute_tensor(full, mesh_of(6), [_StridedShard(1, split_factor=2)], src_data_rank=None)
    counts = holdings({"w": tensor}, {"w": full})
    shards, local = resolve({"w": tensor})["w"], tensor.to_local()
    before = local.clone(), local._version
    for shard in shards:
        shard.tensor.neg_()
    assert torch.equal(local, -before[0])
    assert local._version == before[1] + len(shards)
    return counts, len(shards)


def test_a_local_tensor_of_several_boxes_is_written_through(on_every_rank):
    counts, boxes = zip(*on_every_rank(interleaved), strict=True)
    assert copies(counts) == {"w": 1}
    assert boxes == (2, 2, 2, 2, 2, 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(7, 6)
        self.module = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 6))
        self.head = nn.Linear(6, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("steps", torch.tensor(3))

    def forward(self, tokens):
        return self.head(self.module(self.embed(tokens)))


def sharded(mesh_shape):
    model = fully_shard(Model(), mesh=mesh_of(*mesh_shape))
    reference = {
        name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        for name, tensor in model.state_dict().items()
    }
    return holdings(model, reference)


@pytest.mark.parametrize(("mesh_shape", "replicas"), [((6,), 1), ((2, 3), 2)], ids=["fsdp", "hsdp"])
def test_uneven_and_empty_fsdp_shards(on_every_rank, mesh_shape, replicas):
    counts = copies(on_every_rank(sharded, mesh_shape))
    assert counts.pop("steps") == WORLD
    assert set(counts.values()) == {replicas}


def gathered(reshard_after_forward):
    model, plain, tokens = Model(), Model(), torch.arange(7)
    options = {"mesh": mesh_of(6), "mp_policy": MixedPrecisionPolicy(param_dtype=torch.float64)}
    fully_shard(model.module[0], reshard_after_forward=reshard_after_forward, **options)
    earlier = fully_shard(model, **options).state_dict(), dict(model.named_parameters())
    with torch.no_grad():
        model(tokens)
        assert not isinstance(model.embed.weight, DTensor)
        holdings(model.module, plain.module.state_dict())
        holdings(dict(model.named_parameters()), {k: v.detach() for k, v in plain.named_parameters()})
        counts = holdings(model, plain.state_dict())
        assert not isinstance(model.embed.weight, DTensor)

        for value, destination in enumerate((model, *earlier), 2):
            for shards in resolve(destination, reshard=True).values():
                shards[0].tensor.fill_(value)
            for tensor in plain.parameters():
                tensor.fill_(value)
            assert torch.equal(model(tokens), plain.double()(tokens)), value
    return counts


@pytest.mark.parametrize("reshard_after_forward", [True, False, 2])
def test_sharded_parameters_are_the_truth_after_a_forward_pass(on_every_rank, reshard_after_forward):
    assert copies(on_every_rank(gathered, reshard_after_forward))["head.weight"] == 1


def wrapped(parallel):
    compiled = functools.partial(torch.compile, backend="eager")
    fsdp = functools.partial(fully_shard, mesh=mesh_of(6))
    wrappers = [
        compiled,
        checkpoint_wrapper,
        fsdp if parallel == "fsdp" else nn.parallel.DistributedDataParallel,
    ]
    for order in itertools.permutations(wrappers):
        model = Model()
        model.module[1] = offload_wrapper(model.module[1])
        for wrap in order:
            model.module[0] = wrap(model.module[0])
        for wrap in order:
            model = wrap(model)
        holdings(model, Model().state_dict())
        if parallel == "fsdp":
            holdings(model.state_dict(), Model().state_dict())
    return sorted(resolve(model))


@pytest.mark.parametrize("parallel", ["fsdp", "ddp"])
def test_wrappers_nested_in_any_order(on_every_rank, parallel):
    assert on_every_rank(wrapped, parallel) == [sorted(Model().state_dict())] * WORLD


def alone():
    """Only one rank resolves, so a collective would never end."""
    model = fully_shard(Model(), mesh=mesh_of(6))
    return resolve(model)["embed.weight"][0].offset if dist.get_rank() == 2 else None


def test_no_other_rank_takes_part(on_every_rank):
    assert on_every_rank(alone)[2] == (4, 0)


def scalar():
    return sorted(resolve({"s": distribute_tensor(torch.tensor(1.0), mesh_of(2, 2)), "w": torch.ones(1)}))


def test_a_rank_outside_the_mesh_holds_nothing_of_a_scalar(on_every_rank):
    assert on_every_rank(scalar) == [["s", "w"]] * 4 + [["w"]] * 2


def refused():
    mesh = mesh_of(6)
    with pytest.raises(LayoutError, match=r"'w' has the placement Partial"):
        resolve({"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])})
    with pytest.raises(LayoutError, match=r"'w' has the local shape \(3,\).* give this rank \(2,\)"):
        resolve({"w": DTensor.from_local(torch.ones(3), mesh, [Shard(0)], shape=(12,), stride=(1,))})
    with torch.device("meta"), pytest.raises(LayoutError, match="'weight' is on the meta device"):
        resolve(fully_shard(nn.Linear(6, 6), mesh=mesh))
    return True


def test_what_has_no_boxes_is_refused(on_every_rank):
    assert all(on_every_rank(refused))


def _local_tensors_as_destinations(parent, url):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model, source, inputs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2), torch.ones(3)
    fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float64), reshard_after_forward=False)
    local = {name: tensor.to_local() for name, tensor in model.state_dict().items()}
    with blocking.Subscriber(url, local) as subscriber, blocking.Publisher(url) as publisher, torch.no_grad():
        for version in range(3):
            source.reset_parameters()
            publisher.publish(source, version)
            subscriber.sync(version, timeout=60)
            torch.testing.assert_close(model(inputs).float(), source(inputs))


def test_a_model_whose_local_tensors_are_the_destinations_runs_on_each_version(spawn, url):
    spawn(_local_tensors_as_destinations, url, env={"GLOO_SOCKET_IFNAME": "lo"}).recv()
