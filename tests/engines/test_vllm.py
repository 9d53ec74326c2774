"""What only vLLM has. Here every parameter is compared with what vLLM's own loader gives."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

import pytest
import torch
import transformers

from rl_bridge._tools.bench.transport.rollouts import ray_environment
from rl_bridge.blocking import Publisher
from rl_bridge.vllm import PushFailed, Replicas
from tests import ROOT
from tests.engines.rig import (
    GENERATES,
    LEASE,
    SIZES,
    build,
    checkpoint,
    deepseek,
    fp8_checkpoint,
    greedy,
    llama,
    moe,
    own_slices,
    save,
    sharded,
    wide,
    with_mtp,
)
from tests.procs import until

needs_newest = pytest.mark.skipif(
    not GENERATES, reason="this version of vLLM lacks it, or cannot run it on a CPU"
)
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


@pytest.mark.parametrize("options", [{}, LAYERWISE], ids=["default", "layerwise"])
def test_kept_parameters_stay_as_they_are(tmp_path, serve, url, options):
    server = serve(checkpoint(tmp_path, llama(), 0), generates=False, **options).ready()
    old, new = build(llama(), 0).state_dict(), build(llama(), 1).state_dict()
    trained = {name: tensor for name, tensor in new.items() if "layers.1." in name}
    with Publisher(url, linger=0, **LEASE) as publisher:
        Replicas(server.url, keep="*", subscriber=LEASE).push(publisher.publish(trained, 1))
    assert server.differences(save(tmp_path / "mixed", llama(), old | trained)) == []


@needs_newest
@pytest.mark.parametrize("options", [{}, LAYERWISE], ids=["direct", "layerwise"])
def test_an_fp8_server(tmp_path, serve, url, options):
    config = wide()
    server = serve(
        fp8_checkpoint(tmp_path, config, 0), tp=2, dtype="bfloat16", generates=False, **options
    ).ready()
    replicas = Replicas(server.url, subscriber=LEASE)
    with Publisher(url, linger=0, **LEASE) as publisher, pytest.raises(PushFailed, match="weight_scale_inv"):
        replicas.push(publisher.publish(build(config, 1), 1))
    with Publisher(url, fp8=True, linger=0, **LEASE) as publisher:
        for version in 1, 2:
            replicas.push(publisher.publish(build(config, version), version))
            assert server.differences(fp8_checkpoint(tmp_path, config, version)) == []


@needs_newest
def test_a_server_that_quantises_what_it_loads(tmp_path, serve, url):
    flag, options = "--quantization=fp8_per_block", {"tp": 2, "dtype": "bfloat16", "generates": False}
    server = serve(checkpoint(tmp_path, wide(), 0), flag, **options).ready()
    assert "model.layers.0.mlp.down_proj.weight_scale_inv" in server.differences(
        checkpoint(tmp_path, wide(), 1)
    )
    replicas = Replicas(server.url, subscriber=LEASE)
    with Publisher(url, linger=0, **LEASE) as publisher:
        for version in 1, 2:
            replicas.push(publisher.publish(build(wide(), version), version))
            assert server.differences(checkpoint(tmp_path, wide(), version)) == []


@needs_newest
@pytest.mark.parametrize("options", [{}, LAYERWISE], ids=["direct", "layerwise"])
def test_latent_attention_derives_its_matrices_again(tmp_path, serve, url, options):
    config = deepseek()
    server = serve(checkpoint(tmp_path, config, 0), tp=2, generates=False, **options).ready()
    assert any(name.endswith("W_UV") for name in server.differences(checkpoint(tmp_path, config, 1)))
    replicas = Replicas(server.url, subscriber=LEASE)
    with Publisher(url, linger=0, **LEASE) as publisher:
        for version in 1, 2:
            replicas.push(publisher.publish(build(config, version), version))
            assert server.differences(checkpoint(tmp_path, config, version)) == []


@needs_newest
def test_a_separate_draft_follows_if_it_is_published(tmp_path, serve, url):
    small = llama(num_hidden_layers=1)
    drafts = [checkpoint(tmp_path, small, seed) for seed in (10, 12)]
    draft = json.dumps({"method": "draft_model", "model": drafts[0], "num_speculative_tokens": 1})
    server = serve(checkpoint(tmp_path, llama(), 0), "--speculative-config", draft).ready()
    replicas = Replicas(server.url, subscriber=LEASE)
    with Publisher(url, linger=0, **LEASE) as publisher:
        replicas.push(publisher.publish(build(llama(), 1), 1))
        assert (
            server.differences(checkpoint(tmp_path, llama(), 1))
            == server.differences(drafts[0], "draft")
            == []
        )
        replicas.push(publisher.publish({"": build(llama(), 2), "draft": build(small, 12)}, 2))
    assert (
        server.differences(checkpoint(tmp_path, llama(), 2)) == server.differences(drafts[1], "draft") == []
    )


@needs_newest
def test_a_server_for_lora_adapters_gets_a_new_base(tmp_path, serve, url):
    server = serve(checkpoint(tmp_path, llama(), 0), "--enable-lora", dtype="bfloat16").ready()
    with Publisher(url, linger=0, **LEASE) as publisher:
        Replicas(server.url, subscriber=LEASE).push(publisher.publish(build(llama(), 1), 1))
    assert server.differences(checkpoint(tmp_path, llama(), 1)) == []


@needs_newest
def test_multi_token_prediction_layers_follow_if_they_are_published(tmp_path, serve, url):
    paths = [save(tmp_path / str(seed), *with_mtp(seed)) for seed in (0, 1, 2)]
    draft = "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}'
    server = serve(paths[0], *draft).ready()
    replicas = Replicas(server.url, subscriber=LEASE)
    with Publisher(url, linger=0, **LEASE) as publisher:
        replicas.push(publisher.publish({n: w for n, w in with_mtp(1)[1].items() if "mtp" not in n}, 1))
        assert server.differences(paths[1]) == []
        assert not any("mtp" in name for name in server.differences(paths[0], "draft"))
        replicas.push(publisher.publish(with_mtp(2)[1], 2))
    assert server.differences(paths[2]) == server.differences(paths[2], "draft") == []


def _llm(model):
    import vllm

    from tests.engines.rig import launcher

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so its worker is in this very process
    more = {"compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False}}
    worker = launcher.worker_class()
    return vllm.LLM(
        model, dtype="float32", skip_tokenizer_init=True, worker_cls=worker, **launcher.OPTIONS, **more
    )


class _Actor:
    """As frameworks write it: an `LLM` under the same method names."""

    def __init__(self, model):
        self.llm = _llm(model)

    def collective_rpc(self, *args, **kwargs):
        return self.llm.collective_rpc(*args, **kwargs)

    def reset_prefix_cache(self, **kwargs):
        return self.llm.reset_prefix_cache(**kwargs)

    def tokens(self, prompt):
        import vllm

        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=2, logprobs=0, ignore_eos=True, detokenize=False
        )
        (answer,) = self.llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)[0].outputs
        return list(answer.token_ids), [
            s[t].logprob for s, t in zip(answer.logprobs, answer.token_ids, strict=True)
        ]


def _offline(parent, url, model, in_ray):
    prompt = list(range(2, 42))  # long enough to be cached
    with contextlib.ExitStack() as stack:
        if in_ray:
            os.environ.update(ray_environment(stack.enter_context(tempfile.TemporaryDirectory())))
            import ray

            stack.enter_context(ray.init(num_cpus=1, include_dashboard=False))
            llm = ray.remote(_Actor).remote(model)
            ray.get(llm.tokens.remote(prompt))
        else:
            llm = (actor := _Actor(model)).llm
        replicas = Replicas(llm, subscriber=LEASE)
        publisher = stack.enter_context(Publisher(url, linger=0, **LEASE))
        for version in 1, 2:
            replicas.push(update := publisher.publish(build(llama(), version), version))
            found = ray.get(llm.tokens.remote(prompt)) if in_ray else actor.tokens(prompt)
            assert found == greedy(build(llama(), version), prompt, 2)
        if in_ray:
            ray.kill(llm)
            with pytest.raises(PushFailed, match=r"no server has taken.*its actor has died"):
                until(lambda: replicas.push(update) and False)


@needs_newest
@pytest.mark.parametrize("in_ray", [False, True], ids=["process", "ray"])
def test_the_offline_class(tmp_path, spawn, url, in_ray):
    assert spawn(_offline, url, checkpoint(tmp_path, llama(), 0), in_ray).recv(400) is None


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


@needs_newest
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
