"""What needs SGLang's own flags or loaders."""

import pytest
import transformers

from rl_bridge.blocking import Publisher
from rl_bridge.sglang import PushFailed, Replicas
from tests.engines.rig import (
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
    wide,
)

PROMPT = [5, 17, 200, 9]


def checksums(server):
    """SGLang's own, of every tensor of every rank."""
    ranks = server.call("/weights_checker", {"action": "raw_checksum"})["ranks"]
    assert all(rank["checksums"] for rank in ranks)
    return [rank["checksums"] for rank in ranks]


def test_what_a_loader_derives_is_derived_again(tmp_path, serve, url):
    """Gemma's norms keep their weight plus one."""
    more = {"attn_logit_softcapping": None, "sliding_window": 64, "hidden_act": "gelu_pytorch_tanh"}
    config = transformers.Gemma2Config(**SIZES, num_key_value_heads=2, head_dim=32, **more)
    server = serve(checkpoint(tmp_path, config, 0), tp=2).ready()
    with Publisher(url, linger=0, **LEASE) as publisher:
        replicas = Replicas(server.url, subscriber=LEASE)
        for version in 1, 2:
            replicas.push(publisher.publish(build(config, version), version))
            assert server.generate(PROMPT, 3) == greedy(build(config, version), PROMPT, 3)


def test_expert_parallel_ranks_fetch_only_their_experts(tmp_path, serve, url):
    server = serve(checkpoint(tmp_path, moe(), 1), "--ep-size", "2", tp=2).ready()
    loaded, replicas = checksums(server), Replicas(server.url, subscriber=LEASE)
    with Publisher(url, linger=0, **LEASE) as publisher:
        for version, seed in enumerate([2, 1], 1):
            replicas.push(publisher.publish(build(moe(), seed), version))
            assert (checksums(server) == loaded) == (seed == 1)
        assert server.fetched() == [2 * nbytes for nbytes in own_slices(moe(), 2)]


def there_and_back(server, url, versions, **options):
    """Pushes other weights, and then those that the server began with. Returns what differed on every rank."""
    loaded, replicas = checksums(server.ready()), Replicas(server.url, subscriber=LEASE)
    with Publisher(url, linger=0, **LEASE, **options) as publisher:
        replicas.push(publisher.publish(versions(2), 1))
        pairs = list(zip(loaded, checksums(server), strict=True))
        replicas.push(publisher.publish(versions(1), 2))
    assert checksums(server) == loaded
    changed = {name for name in loaded[0] if all(before[name] != now[name] for before, now in pairs)}
    assert [name for name in loaded[0] if name.endswith("weight") and name not in changed] == []
    return changed


def test_a_loader_that_joins_two_tensors_and_splits_a_third(tmp_path, serve, url):
    """DeepSeek's does. Its attention cannot run on a CPU."""
    server = serve(checkpoint(tmp_path, deepseek(), 1), tp=2)
    changed = there_and_back(server, url, lambda seed: build(deepseek(), seed))
    assert {f"model.layers.{n}.self_attn.{name}" for n in (0, 1) for name in ("w_kc", "w_vc")} <= changed


def test_an_fp8_server(tmp_path, serve, url):
    server = serve(fp8_checkpoint(tmp_path, wide(), 1), tp=2, dtype="bfloat16")
    changed = there_and_back(server, url, lambda seed: build(wide(), seed), fp8=True)
    assert "model.layers.0.mlp.down_proj.weight_scale_inv" in changed


def test_a_server_that_quantises_what_it_loads_is_refused(tmp_path, serve, url):
    server = serve(checkpoint(tmp_path, wide(), 0), "--quantization=fp8", dtype="bfloat16").ready()
    with (
        Publisher(url, linger=0, **LEASE) as publisher,
        pytest.raises(PushFailed, match="Fp8LinearMethod has replaced"),
    ):
        Replicas(server.url, subscriber=LEASE).push(publisher.publish(build(wide(), 1), 1))
    assert server.writes() == 0


def test_a_separate_draft(tmp_path, serve, url):
    """Its attention cannot run here either."""
    small = llama(num_hidden_layers=1)
    flags = (
        "--speculative-algorithm=STANDALONE",
        f"--speculative-draft-model-path={checkpoint(tmp_path, small, 11)}",
    )
    server = serve(checkpoint(tmp_path, llama(), 1), *flags)
    changed = there_and_back(
        server, url, lambda seed: {"": build(llama(), seed), "draft": build(small, 10 + seed)}
    )
    assert any(name.startswith("draft") for name in changed)


def test_a_wrong_key_and_a_pause_that_aborts(tmp_path, serve, url):
    server = serve(checkpoint(tmp_path, llama(), 0)).ready()
    with Publisher(url, linger=0, **LEASE) as publisher:
        update = publisher.publish(build(llama(), 1), 1)
        with pytest.raises(PushFailed, match=r"may still be serving.*--admin-api-key"):
            Replicas(server.url, api_key="wrong").push(update)
        Replicas(server.url, pause="abort", subscriber=LEASE).push(update)
    assert server.generate(PROMPT, 2) == greedy(build(llama(), 1), PROMPT, 2)
