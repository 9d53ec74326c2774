"""What the ranks of test_flat.py run: the real DeepSpeed and FSDP1, on the CPU."""

import contextlib
import copy
import functools
import importlib

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from resilience._layout.boxes import whole
from rl_bridge import LayoutError, fp8_destinations, models
from rl_bridge._weights import resolve
from rl_bridge.blocking import Coordinator, Publisher, Subscriber
from tests.ranks import shared_url
from tests.rl_bridge.models import sweep, tiny
from tests.rl_bridge.weights.test_fp8 import quantised

FSDP = fsdp.FullyShardedDataParallel
TOKENS = torch.tensor([[1, 5, 0, 3, 4, 2, 5]])
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 20,
    "head_dim": 4,
    "num_attention_heads": 4,
}  # no size divides by 3
for family in "qwen3_moe", "qwen2_5_vl":  # before the fork, so that it is imported once
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
# DeepSpeed would spend a minute compiling this, for collectives that Gloo also has.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def zero(model, stage=3, **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        # Norms stay gathered, as they do in a real model.
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 30, **options},
    }
    for bucket in "reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size":
        config["zero_optimization"][bucket] = 10_000
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step():
        engine.backward(engine(TOKENS + dist.get_rank(), labels=TOKENS).loss)
        engine.step()

    def gathered():
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    return engine, step, gathered


def fsdp1(model, **options):
    layers = {type(module) for module in model.modules() if type(module).__name__.endswith("DecoderLayer")}
    wrapped = FSDP(model, auto_wrap_policy=ModuleWrapPolicy(layers), device_id=torch.device("cpu"), **options)
    optimizer = torch.optim.AdamW(wrapped.parameters(), lr=0.01)

    def step():
        wrapped(TOKENS + dist.get_rank(), labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return wrapped, step, lambda: {name: tensor.clone() for name, tensor in wrapped.state_dict().items()}


def fsdp2(model):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fsdp.fully_shard(module)
    optimizer = torch.optim.AdamW(fsdp.fully_shard(model).parameters(), lr=0.01)

    def step():
        model(TOKENS + dist.get_rank(), labels=TOKENS).loss.backward()
        optimizer.step()

    return model, step, lambda: {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


TRAINERS = {
    "fsdp2": fsdp2,
    "zero-1": functools.partial(zero, stage=1),
    "zero-2": functools.partial(zero, stage=2),
    "zero-3": zero,
    "fsdp1": fsdp1,
    "fsdp1-orig": functools.partial(fsdp1, use_orig_params=True),
    "fsdp1-mixed": functools.partial(
        fsdp1,
        sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP,
        mixed_precision=fsdp.MixedPrecision(param_dtype=torch.bfloat16),
    ),
}


def replaced_data():
    """As a hand-written moving average does it."""
    torch.manual_seed(0)
    wrapped = FSDP(torch.nn.Linear(7, 5), use_orig_params=True, device_id=torch.device("cpu"))
    for parameter in wrapped.parameters():
        parameter.data = parameter.data + 1
    got = [(n, s.box, s.tensor.clone()) for n, shards in resolve(wrapped).items() for s in shards]
    with FSDP.summon_full_params(wrapped):
        full = dict(wrapped.named_parameters())
        assert all(torch.equal(t, full[n][box.slices(whole(full[n].shape))]) for n, box, t in got)
    return sum(t.numel() for _, _, t in got)


def adapted(model):
    config = peft.LoraConfig(r=5, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def synced(trainer, variant, lora=False, fp8=False):
    """Two steps, each synced into a generator on two of the ranks, against the trainer's own gathered state."""
    rank, model = dist.get_rank(), tiny.model(variant, **SIZES).requires_grad_().train()
    model = adapted(model) if lora else model
    twin = copy.deepcopy(model)
    wrapped, step, gathered = TRAINERS[trainer](model)
    shards = models.layout(model.config, rank % 2, 2).allocate()
    shards = fp8_destinations(shards) if fp8 else shards
    with shared_url() as url, contextlib.ExitStack() as stack:
        publisher = stack.enter_context(Publisher(url, rank=rank, world_size=3, fp8=fp8))
        if rank < 2:
            subscriber = stack.enter_context(Subscriber(url, shards, group="g", rank=rank, world_size=2))
        for version in 1, 2:
            step()
            twin.load_state_dict(gathered())
            with torch.no_grad():
                wrapped(TOKENS)  # Some parameters stay gathered after it.
            publisher.publish(wrapped, version)
            if rank < 2:
                assert subscriber.sync(timeout=60) == version
                full = tiny.checkpoint(copy.deepcopy(twin).merge_and_unload() if lora else twin)
                check(shards, full, lora, fp8)
            dist.barrier()
    return len(shards)


def check(shards, full, lora, fp8):
    if fp8:
        full = quantised(full, lambda name: "proj" in name)
    for name, shard in shards.items():
        # A tile of BA may be summed in another order than the whole.
        tolerance = {"rtol": 0, "atol": 1e-6 if lora else 0}
        torch.testing.assert_close(shard.tensor.float(), tiny.cut(full[name], shard).float(), **tolerance)


def as_a_reference_model(trainer):
    """The sharded model is the destination, and has run a forward pass on its old weights."""
    rank, source = dist.get_rank(), tiny.model("llama", **SIZES)
    wrapped = TRAINERS[trainer](copy.deepcopy(source).requires_grad_())[0]
    with (
        shared_url() as url,
        Publisher(url, rank=rank, world_size=3) as publisher,
        Subscriber(url, wrapped, group="reference", rank=rank, world_size=3) as subscriber,
        torch.no_grad(),
    ):
        for version in 1, 2:
            wrapped(TOKENS)
            for parameter in source.parameters():
                parameter.neg_().add_(0.1)
            publisher.publish(source, version)
            subscriber.sync(timeout=60)
            assert torch.equal(wrapped(TOKENS).logits, source(TOKENS).logits)
        dist.barrier()


def vision_language(trainer):
    """A model whose names depend on its class and on the paths of its parts, both of which wrappers change."""
    torch.manual_seed(0)
    model = sweep.tiny("qwen2_5_vl")
    expected = {name: tensor.clone() for name, tensor in tiny.checkpoint(model).items()}
    wrapped = TRAINERS[trainer](model)[0]
    for weights in wrapped, wrapped.state_dict():
        shards = resolve(weights)
        assert shards.keys() == expected.keys()
        tiny.assert_exact(
            {name: [s for s in own if s.tensor.numel()] for name, own in shards.items()}, expected
        )


def refusals():
    def model():
        return tiny.model("llama", **SIZES).requires_grad_()

    engine, flat, orig = zero(model())[0], fsdp1(model())[0], fsdp1(model(), use_orig_params=True)[0]
    with Coordinator() as coordinator, Publisher(coordinator.url, rank=0, world_size=1) as publisher:

        def refused(weights, message):
            with pytest.raises(LayoutError, match=message):
                publisher.publish(weights, 1)

        refused(engine.module.state_dict(), "empty placeholder.*pass the DeepSpeed engine")
        refused(((n, p.data) for n, p in engine.module.named_parameters()), "empty placeholder")
        for wrapped in flat, orig:
            refused(wrapped.module, "flattened by FSDP1")
            refused(wrapped.named_parameters(), "flattened by FSDP1")
            with FSDP.summon_full_params(wrapped):
                refused(wrapped, "inside summon_full_params")
        mesh = dist.init_device_mesh("cpu", (1, 3), mesh_dim_names=("dp", "tp"))
        split = parallelize_module(torch.nn.Linear(4, 6), mesh["tp"], ColwiseParallel())
        nested = FSDP(split, device_mesh=mesh["dp"], device_id=torch.device("cpu"), use_orig_params=True)
        refused(nested, "FSDP1 over tensor parallelism")
        # DeepSpeed's quantiser is a compiled kernel, so the partition only gets the type of its codes.
        partition = engine.module.model.norm.weight.ds_tensor
        partition.data = partition.data.to(torch.int8)
        refused(engine, "quantised the partition of 'model.norm.weight'")
        # Swapping needs DeepSpeed's compiled I/O library, so the partition is only labelled as it would be.
        engine.module.lm_head.weight.ds_tensor.final_location = OffloadDeviceEnum.nvme
        refused(engine, "'model.embed_tokens.weight' on NVMe")
