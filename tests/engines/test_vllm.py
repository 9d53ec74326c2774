"""What only vLLM has. Here every parameter is compared with what vLLM's own loader gives."""

import subprocess
import sys

import pytest
import torch
import transformers

from rl_bridge.blocking import Publisher
from rl_bridge.vllm import PushFailed, Replicas
from tests import ROOT
from tests.engines.rig import GENERATES, LEASE, SIZES, build, checkpoint, llama, moe, own_slices, sharded

LAYERWISE = {"env": {"VLLM_RELOAD_MODE": "layerwise"}}
PARALLEL = {
    "tensor": (llama(tie_word_embeddings=True), [], {"tp": 3}),
    "pipeline": (llama(), ["--pipeline-parallel-size=2"], {}),
    "expert": (moe(), ["--enable-expert-parallel"], {"tp": 2}),
    "layerwise": (moe(), [], {"tp": 2} | LAYERWISE),
}


@pytest.mark.parametrize("kind", PARALLEL)
def test_each_rank_fetches_its_slices_and_gets_what_the_loader_gives(tmp_path, serve, train, kind):
    config, flags, options = PARALLEL[kind]
    server = serve(checkpoint(tmp_path, config, 0), *flags, generates=False, **options)
    trainer, first = train(config, server), checkpoint(tmp_path, config, 1)
    before = server.ready().workers("compare", first)
    assert all(len(rank["different"]) == rank["count"] for rank in before)

    slices = own_slices(config, options.get("tp", 1))
    for version, seed in enumerate([1, 2, 1], 1):
        assert trainer.push(version, seed).dropped == {}
        assert server.differences(checkpoint(tmp_path, config, seed)) == []
        fetched = [sum(server.fetched())] if kind == "pipeline" else server.fetched()
        assert fetched == [version * nbytes for nbytes in slices]
    assert [r["addresses"] for r in server.workers("compare", first)] == [r["addresses"] for r in before]


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        # Its loader reorders the fused QKV by copying.
        pytest.param(transformers.BloomConfig(**SIZES), ["-tp=3"], id="bloom"),
        # Its weights are transposed. No padding, and no activation that needs a kernel.
        pytest.param(
            transformers.GPT2Config(**SIZES | {"vocab_size": 320}, activation_function="relu"),
            ["--load-format=dummy"],
            id="gpt2",
        ),
    ],
)
def test_loaders_that_do_more_than_slice(tmp_path, serve, url, config, flags):
    server = serve(checkpoint(tmp_path, config, 0), *flags, generates=False).ready()
    with Publisher(url, linger=0, **LEASE) as publisher:
        replicas = Replicas(server.url, subscriber=LEASE)
        for version in 1, 2:
            replicas.push(publisher.publish(build(config, version), version))
            assert server.differences(checkpoint(tmp_path, config, version)) == []


def test_a_name_that_the_model_lacks_is_refused_until_it_is_skipped(tmp_path, serve, url):
    backend = "--weight-transfer-config", '{"backend": "rl_bridge"}'
    server = serve(checkpoint(tmp_path, llama(), 0), *backend, generates=False, **LAYERWISE).ready()
    weights = build(llama(), 1).state_dict() | {"v_head.weight": torch.ones(1, 4)}
    # Two pipeline stages: rank 0 does not know all the names.
    stages = [{name: w for name, w in weights.items() if ("layers.1." in name) == bool(r)} for r in range(2)]
    with (
        Publisher(url, rank=0, world_size=2, **LEASE) as first,
        Publisher(url, rank=1, world_size=2, **LEASE) as second,
    ):
        second.publish(stages[1], 1)
        update = first.publish(stages[0], 1)
        for skip, culprit in ([], "v_head"), (["v_head.*", "model.norm.*"], "model.norm.weight"):
            with pytest.raises(PushFailed, match=culprit):
                Replicas(server.url, skip=skip, subscriber=LEASE, watch=None).push(update)
            assert (server.paused, server.writes()) == (True, 0)

        Replicas(server.url, skip="v_head.*", subscriber=LEASE).push(update)
        assert not server.paused
        assert server.differences(checkpoint(tmp_path, llama(), 1)) == []


def _through_the_factory(parent, url, meeting, rank, config, server):
    from vllm.distributed.weight_transfer import (
        HTTPVLLMWeightSyncClient,
        ModuleSource,
        WeightTransferTrainerFactory,
    )

    from rl_bridge.vllm import TrainerInfo

    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    info = TrainerInfo(url, world_size=2, rank=rank, publisher=LEASE, replicas={"subscriber": LEASE})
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


@pytest.mark.skipif(not GENERATES, reason="this version has no trainer interface")
def test_vllms_own_trainer_interface(tmp_path, serve, spawn, url):
    config = llama(tie_word_embeddings=True)
    server = serve(checkpoint(tmp_path, config, 0), generates=False).ready()
    meeting = f"file://{tmp_path}/meeting"
    ranks = [spawn(_through_the_factory, url, meeting, rank, config, server.url) for rank in range(2)]
    assert ranks[0].recv(120).delivered == [server.url]
    assert ranks[1].recv() is None
    assert server.differences(checkpoint(tmp_path, config, 1)) == []


def test_the_example(tmp_path, serve, url):
    model = checkpoint(tmp_path, llama(), 0)
    server = serve(model, dtype="bfloat16", generates=False).ready()
    script = ROOT / "examples/vllm_serve/train.py"
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", script, model, url, server.url]
    output = subprocess.check_output(command, text=True, timeout=150)
    assert output.count(f"delivered=['{server.url}']") == 3
    assert server.writes() == 3
