"""FSDP2 trainers into vLLM's model classes, through the backend that vLLM finds by entry point."""

import subprocess
import sys

import pytest
import torch
import transformers

from tests import ROOT
from tests.engines.vllm.rig import SIZES, build, checkpoint, llama, mistral, sharded


def own_slices(config, tp):
    """Bytes for each rank of a Llama, from the model's sizes alone. vLLM pads a vocabulary to a multiple of 64."""
    parameters = dict(build(config, 0).named_parameters())  # a tied one appears once
    tables = sum("embed_tokens" in name or "lm_head" in name for name in parameters)
    split = sum(p.numel() for name, p in parameters.items() if "_proj" in name)
    whole = sum(p.numel() for name, p in parameters.items() if "norm" in name)
    share = -(-config.vocab_size // 64) * 64 // tp
    rows = [min(share, config.vocab_size - rank * share) for rank in range(tp)]
    return [2 * (split // tp + whole + tables * count * config.hidden_size) for count in rows]


@pytest.mark.parametrize(("tp", "kind", "tied"), [(1, llama, False), (3, llama, True), (3, mistral, False)])
def test_each_rank_fetches_its_slices_and_gets_what_the_loader_gives(tmp_path, serve, train, tp, kind, tied):
    config = kind(tie_word_embeddings=tied)
    server = serve(checkpoint(tmp_path, config, 0), tp=tp)
    trainer, first = train(config, server), checkpoint(tmp_path, config, 1)
    before = server.ready().workers("compare", first)
    assert all(len(rank["different"]) == rank["count"] for rank in before)

    for version, seed in enumerate([1, 2, 1], 1):
        report = trainer.push(version, seed)
        assert (report.delivered, report.dropped) == ([server.url], {})
        assert server.differences(checkpoint(tmp_path, config, seed)) == []
        assert server.fetched() == [version * nbytes for nbytes in own_slices(config, tp)]
        assert (server.version, server.paused) == (str(version), False)
    assert [r["addresses"] for r in server.workers("compare", first)] == [r["addresses"] for r in before]


@pytest.mark.parametrize(
    ("config", "options", "unplanned"),
    [
        # Its loader reorders the fused QKV by copying, which vLLM cannot plan.
        pytest.param(transformers.BloomConfig(**SIZES), {"tp": 3}, "query_key_value", id="some"),
        pytest.param(llama(), {"env": {"VLLM_RELOAD_MODE": "layerwise"}}, "", id="all"),
    ],
)
def test_what_vllm_cannot_plan_goes_through_load_weights(tmp_path, serve, train, config, options, unplanned):
    server = serve(checkpoint(tmp_path, config, 0), **options)
    trainer = train(config, server)
    server.ready()
    for version in 1, 2:
        assert trainer.push(version, version).dropped == {}
        assert server.differences(checkpoint(tmp_path, config, version)) == []
    expected = sorted(name for name in build(config, 0).state_dict() if unplanned in name)
    assert [sorted(names) for names in server.workers("unplanned")] == [expected] * options.get("tp", 1)


def test_transposed_weights_after_a_start_without_any(tmp_path, serve, train):
    # No padding, which the dummy loader fills with noise, and no activation that needs a kernel.
    config = transformers.GPT2Config(**SIZES | {"vocab_size": 320}, activation_function="relu")
    server = serve(checkpoint(tmp_path, config, 0), "--load-format", "dummy")
    trainer = train(config, server)
    server.ready()
    assert trainer.push(1, 1).dropped == {}
    assert server.workers("unplanned") == [[]]

    assert server.differences(checkpoint(tmp_path, config, 1)) == []


def test_pipeline_stages_fetch_only_their_layers(tmp_path, serve, train):
    config = llama()
    server = serve(checkpoint(tmp_path, config, 0), "--pipeline-parallel-size", "2")
    trainer = train(config, server)
    server.ready()
    assert trainer.push(1, 1).dropped == {}
    assert server.differences(checkpoint(tmp_path, config, 1)) == []
    assert [sum(server.fetched())] == own_slices(config, 1)


def _interleaved(parent):
    from vllm.model_executor.model_loader.reload import start_reload
    from vllm.model_executor.model_loader.reload.direct import record_checkpoint_layout

    from rl_bridge.vllm._destinations import Destinations
    from rl_bridge.vllm._messages import Published

    class Model(torch.nn.Linear):
        def load_weights(self, weights):
            for _, weight in weights:
                self.weight.data.view(3, 2, 4).copy_(weight[6:].view(2, 3, 4).transpose(0, 1))

    model, expected, full = Model(4, 6, bias=False), Model(4, 6, bias=False), torch.randn(12, 4)
    expected.load_weights([("w", full)])
    record_checkpoint_layout(model)
    start_reload(model)
    destinations = Destinations(model, [Published("w", "float32", (12, 4))])
    (shard,) = destinations.shards["w"]
    shard.tensor.copy_(full[6:])
    destinations.complete()
    return shard.offset, torch.equal(model.weight, expected.weight)


def test_a_box_that_a_loader_interleaves(spawn):
    assert spawn(_interleaved).recv(150) == ((6, 0), True)


def _through_the_factory(parent, url, meeting, rank, config, server):
    from vllm.distributed.weight_transfer import (
        HTTPVLLMWeightSyncClient,
        ModuleSource,
        WeightTransferTrainerFactory,
    )

    from rl_bridge.vllm import TrainerInfo

    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    info = TrainerInfo(url, world_size=2, rank=rank, publisher={"dtype": torch.bfloat16})
    source = ModuleSource(sharded(config, 1))
    with pytest.raises(TypeError, match="reset its prefix cache"):
        WeightTransferTrainerFactory.trainer_init(info, client=object(), source=source)
    engine = WeightTransferTrainerFactory.trainer_init(
        info, client=HTTPVLLMWeightSyncClient(server), source=source
    )
    report = engine.send_weights()
    torch.distributed.barrier()
    engine.shutdown()
    return report


def test_vllms_own_trainer_interface(tmp_path, serve, spawn, url):
    config = llama(tie_word_embeddings=True)
    server = serve(checkpoint(tmp_path, config, 0)).ready()
    meeting = f"file://{tmp_path}/meeting"
    ranks = [spawn(_through_the_factory, url, meeting, rank, config, server.url) for rank in range(2)]
    assert ranks[0].recv(120).delivered == [server.url]
    assert ranks[1].recv() is None
    assert server.differences(checkpoint(tmp_path, config, 1)) == []


def test_the_example(tmp_path, serve, url):
    model = checkpoint(tmp_path, llama(), 0)
    server = serve(model).ready()
    script = ROOT / "examples/vllm_serve/train.py"
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", script, model, url, server.url]
    output = subprocess.check_output(command, text=True, timeout=150)
    assert output.count(f"delivered=['{server.url}']") == 3
    assert server.version == "3"
