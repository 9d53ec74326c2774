"""Megatron-Core on four ranks, against the logits of its own forward pass."""

from tests.ranks import gloo_ranks

CASES = [
    ("qwen2", {"tp": 2}),
    ("llama", {"pp": 2, "vp": 2}),
    ("llama", {"pp": 2, "tp": 2}),
    ("qwen3", {"tp": 4}),  # more ranks than KV heads
    ("qwen3", {"overlap": True}),
    ("mixtral", {"ep": 2}),
    ("qwen3_moe", {"ep": 2, "etp": 2}),
    ("glm4_moe", {"ep": 2, "pp": 2}),
    ("deepseek_v3", {"ep": 2, "tp": 2, "etp": 1}),
    ("deepseek_v3", {"pp": 2, "fused_norms": True}),
    ("qwen2_moe", {"ep": 4}),  # by a table of the user's
]


def test_a_transformers_model_computes_what_megatron_does(tmp_path):
    """One test, so that one worker imports Megatron and starts the ranks."""
    module = "tests.rl_bridge.trainers.megatron_ranks"
    with gloo_ranks(module, 4, tmp_path / "store", TORCHDYNAMO_DISABLE="1") as run:
        for case in CASES:
            error, change = run("logits_match", *case)[-1]
            assert error < 2e-5, case
            assert change > 0.1, case
        run("narrowed")
        run("refusals")
