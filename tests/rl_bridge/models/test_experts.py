"""Experts that are packed in 3-D on one side, or on both, and named one by one on the way."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from resilience import LayoutError, split
from rl_bridge import Shard, blocking, models
from rl_bridge._weights import resolve
from tests.rl_bridge.sync.test_exact import job

from . import tiny


def blank(variant):
    model = tiny.model(variant)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    return model


def packed_share(state, config, rank, degree, dim=0):
    """Copies of one rank's packed experts, and the rest whole, under checkpoint names."""
    weights = dict(state)
    for name, tensor in state.items():
        if tensor.ndim == 3:
            mine = split(tensor.shape[dim], degree)[rank]
            offset = [mine.start * (d == dim) for d in range(3)]
            weights[name] = Shard(tensor.narrow(dim, mine.start, len(mine)).clone(), tensor.shape, offset)
    return weights, models.unpack_experts(weights, config)


# By expert, across the seam of gate and up, and by column.
SHARES = pytest.mark.parametrize(("variant", "dim"), [("mixtral", 0), ("qwen3_moe", 1), ("mixtral", 2)])


@SHARES
def test_five_packed_experts_on_two_ranks_reach_named_ones_on_three(url, variant, dim):
    model = tiny.model(variant)
    named = [models.layout(model.config, rank, 3, ep=3).allocate() for rank in range(3)]
    with job(url, named, trainers=2) as sync:
        for _ in range(3):
            state = {name: tensor.neg_() for name, tensor in model.state_dict().items()}
            sync(*(packed_share(state, model.config, rank, 2, dim)[1] for rank in range(2)))
            for shards in named:
                tiny.assert_exact(shards, tiny.checkpoint(model))
    block, gate, up = (
        ("block_sparse_moe", "w1", "w3") if variant == "mixtral" else ("mlp", "gate_proj", "up_proj")
    )
    halves = [named[2][f"model.layers.0.{block}.experts.4.{half}.weight"].tensor for half in (gate, up)]
    assert torch.equal(torch.cat(halves), model.model.layers[0].mlp.experts.gate_up_proj[4])


@SHARES
def test_five_named_experts_on_two_ranks_reach_packed_ones_on_three(url, variant, dim):
    model = tiny.model(variant)
    named = [models.layout(model.config, rank, 2, ep=2).allocate() for rank in range(2)]
    for shards in named:
        tiny.fill(shards, tiny.checkpoint(model))
    packed = [packed_share(blank(variant).state_dict(), model.config, rank, 3, dim) for rank in range(3)]
    with job(url, [views for _, views in packed], trainers=2) as sync:
        sync(*named)
    for weights, _ in packed:
        experts = {name: value for name, value in weights.items() if isinstance(value, Shard)}
        assert len(experts) == 4
        tiny.assert_exact(experts, model.state_dict())


def train(parent, path, rank):
    """Publishes Mixtral under FSDP2 and then Qwen3-MoE under transformers' own expert parallelism."""
    dist.init_process_group("gloo", f"file://{path}/store", rank=rank, world_size=2)
    model = tiny.model("mixtral")
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    model.model.layers[0].unshard()  # As after a forward pass.
    parallel = transformers.AutoModelForCausalLM.from_pretrained(
        path, distributed_config=transformers.distributed.DistributedConfig(tp_size=2, ep_size=2)
    )
    parent.send("ready")
    for weights in model, parallel:
        with blocking.Publisher(parent.recv(), rank=rank, world_size=2) as publisher:
            publisher.publish(weights, version=1).wait(30)
            parent.send(sorted({int(n.split(".")[5]) for n in resolve(weights) if ".experts." in n}))


def test_modules_under_fsdp2_and_expert_parallelism(spawn, tmp_path):
    even = tiny.model("qwen3_moe", num_experts=4, intermediate_size=36, vocab_size=54)
    even.save_pretrained(tmp_path)
    trainers = [
        spawn(
            train,
            tmp_path,
            rank,
            env={"GLOO_SOCKET_IFNAME": "lo", "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"},
        )
        for rank in range(2)
    ]
    assert [trainer.recv() for trainer in trainers] == ["ready"] * 2
    for model, held in (tiny.model("mixtral"), [[0, 1, 2], [3, 4]]), (even, [[0, 1], [2, 3]]):
        ranks = [models.layout(model.config, rank, 3, ep=3).allocate() for rank in range(3)]
        with blocking.Coordinator() as coordinator, job(coordinator.url, ranks, trainers=0) as sync:
            for trainer in trainers:
                trainer.send(coordinator.url)
            assert [subscriber.sync(timeout=20) for subscriber in sync.subscribers] == [1] * 3
            assert [trainer.recv() for trainer in trainers] == held
        for shards in ranks:
            tiny.assert_exact(shards, tiny.checkpoint(model))


def test_wrappers_and_neighbours_keep_their_names():
    sparse, dense = tiny.model("mixtral"), tiny.model("llama")
    expected = {f"actor.{n}" for n in tiny.checkpoint(sparse)} | {f"critic.{n}" for n in dense.state_dict()}
    sparse.model.layers[0] = checkpoint_wrapper(sparse.model.layers[0])
    assert set(resolve(nn.ModuleDict({"actor": sparse, "critic": dense}))) == expected
    assert "0.block_sparse_moe.experts.4.w3.weight" in resolve(sparse.model.layers)


def test_a_plain_share_of_the_experts_is_not_taken_for_the_first_ones():
    model = tiny.model("qwen3_moe")
    experts = model.model.layers[0].mlp.experts
    experts.down_proj = nn.Parameter(experts.down_proj[3:])
    with pytest.raises(LayoutError, match=r"down_proj.* does not hold all 5 experts.*DTensor"):
        resolve(model)
