"""LoRA and FP8 under FSDP2, tensor parallelism and DDP, in real Gloo processes."""

import copy
import gc
import multiprocessing

import peft
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers.pytorch_utils import Conv1D

from rl_bridge import fp8_destinations
from rl_bridge._publisher.transforms import recipe
from rl_bridge.blocking import Publisher, Subscriber
from tests.fault_points import tune
from tests.procs import Child
from tests.rl_bridge.weights.test_fp8 import quantised, wrong

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WORLD = 4


def adapted(version):
    torch.manual_seed(version)
    layers = {
        "embed": nn.Embedding(70, 40),
        "up": nn.Linear(140, 300),
        "thin": nn.Linear(300, 3),
        "conv": Conv1D(200, 150),
        "plain": nn.Linear(130, 130),
        "lm_head": nn.Linear(40, 70),
    }
    config = peft.LoraConfig(
        r=6, target_modules=list(layers)[:4], rank_pattern={"thin": 1}, modules_to_save=["lm_head"]
    )
    model = peft.get_peft_model(nn.Sequential(nn.ModuleDict(layers)).bfloat16(), config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.1)
    return model


def sharded(model, how, meshes):
    layers = model.get_base_model()[0]
    layers["up"] = checkpoint_wrapper(layers["up"])
    if how == "ddp":
        return torch.compile(nn.parallel.DistributedDataParallel(model))
    if how == "columns":
        for module in model.modules():
            for name, p in list(module.named_parameters(recurse=False)):
                placed = distribute_tensor(p.detach(), meshes[0], [Shard(p.ndim - 1)], src_data_rank=None)
                setattr(module, name, nn.Parameter(placed, p.requires_grad))
        return model
    mesh = meshes[how == "hybrid"]
    for module in layers["conv"], layers["up"].lora_A["default"], model:
        fully_shard(module, mesh=mesh)
    if how == "gathered":
        layers["up"].lora_A["default"].unshard()
    return torch.compile(model)


def fork_ranks(parent, store):
    """From one process, so that peft and the compiler are imported once."""
    torch.compile(nn.Identity())
    gc.freeze()
    for rank in range(1, WORLD):
        multiprocessing.get_context("fork").Process(target=serve, args=(None, rank, store)).start()
    serve(parent, 0, store)


def everyone(value):
    values = [None] * WORLD
    dist.all_gather_object(values, value)
    return values


def serve(parent, rank, store):
    def tell(value):
        values = everyone(value)
        if parent:
            parent.send(values)

    def hear():
        return everyone(parent and parent.recv())[0]

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=WORLD)
    meshes = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))
    tune(recipe, "_BATCH_BYTES", 12_000)  # so that there are several
    while True:
        url, how, options = hear()
        with Publisher(url, rank=rank, world_size=WORLD, lease=30, **options) as publisher:
            for version in 1, 2:
                model = sharded(adapted(version), how, meshes)
                local = [getattr(p, "_local_tensor", p).detach() for p in model.parameters()]
                before = copy.deepcopy(local)
                publisher.publish(model, version, timeout=30)
                tell(all(map(torch.equal, local, before)))
                hear()
        tell("left")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    first = Child(fork_ranks, store, env={"GLOO_SOCKET_IFNAME": "lo"})
    yield first
    for forked in psutil.Process(first.pid).children():
        forked.kill()
    first.kill()


def expected(version, options):
    if options.get("lora"):
        return peft.get_peft_model_state_dict(adapted(version), save_embedding_layers=False)
    full = adapted(version).merge_and_unload().state_dict()
    return quantised(full, lambda name: "fp8" in options and "embed" not in name and "lm_head" not in name)


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("fsdp", {}),
        ("fsdp", {"fp8": True}),
        ("fsdp", {"lora": "adapter"}),
        ("gathered", {}),
        ("hybrid", {"fp8": True}),
        ("columns", {"fp8": True}),
        ("ddp", {}),
    ],
)
def test_sharded_ranks_give_what_peft_and_transformers_make_of_the_full_model(url, ranks, how, options):
    target = fp8_destinations(expected(0, options), options.get("fp8", False))
    with Subscriber(url, target, lease=30) as subscriber:
        ranks.send((url, how, options))
        results = []
        for version in 1, 2:
            untouched = ranks.recv(150)  # the first waits for peft to be imported
            subscriber.sync(version, timeout=30)
            results.append((all(untouched), wrong(target, expected(version, options))))
            ranks.send("next")
    assert ranks.recv() == ["left"] * WORLD
    assert results == [(True, [])] * 2
