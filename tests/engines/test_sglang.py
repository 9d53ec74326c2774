"""What needs SGLang's own flags or loaders."""

import pytest
import transformers

from rl_bridge.blocking import Publisher
from rl_bridge.sglang import PushFailed, Replicas
from tests.engines.rig import LEASE, SIZES, build, checkpoint, greedy, llama, moe, own_slices

PROMPT = [5, 17, 200, 9]
LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def checksums(server):
    """SGLang's own, of every tensor of every rank."""
    ranks = server.call("/weights_checker", {"action": "checksum"})["ranks"]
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


def test_a_loader_that_joins_two_tensors(tmp_path, serve, url):
    """DeepSeek's does. Its attention cannot run on a CPU."""
    more = {"first_k_dense_replace": 2, "moe_layer_freq": 1, "rope_parameters": YARN}
    config = transformers.DeepseekV3Config(**SIZES, **LATENT, num_key_value_heads=6, **more)
    server = serve(checkpoint(tmp_path, config, 1), tp=2).ready()
    loaded, replicas = checksums(server), Replicas(server.url, subscriber=LEASE)
    with Publisher(url, linger=0, **LEASE) as publisher:
        replicas.push(publisher.publish(build(config, 2), 1))
        for before, now in zip(loaded, checksums(server), strict=True):
            assert [name for name in before if name.endswith("weight") and before[name] == now[name]] == []
        replicas.push(publisher.publish(build(config, 1), 2))
    assert checksums(server) == loaded


def test_a_wrong_key_and_a_pause_that_aborts(tmp_path, serve, url):
    server = serve(checkpoint(tmp_path, llama(), 0)).ready()
    with Publisher(url, linger=0, **LEASE) as publisher:
        update = publisher.publish(build(llama(), 1), 1)
        with pytest.raises(PushFailed, match=r"may still be serving.*--admin-api-key"):
            Replicas(server.url, api_key="wrong").push(update)
        Replicas(server.url, pause="abort", subscriber=LEASE).push(update)
    assert server.generate(PROMPT, 2) == greedy(build(llama(), 1), PROMPT, 2)
