import pytest
import torch

from resilience import Box, LayoutError
from rl_bridge import models

from . import tiny


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_ranks_cover_the_checkpoint_at_every_degree(variant):
    full = tiny.model(variant).state_dict()
    for degree in range(1, 10):
        holders = {name: torch.zeros_like(tensor) for name, tensor in full.items()}
        for rank in range(degree):
            layout = models.layout(tiny.config(variant), rank, degree)
            assert {n: part.global_shape for n, part in layout.items()} == {
                n: t.shape for n, t in full.items()
            }
            for name, (_, [box]) in layout.items():
                holders[name][tuple(slice(o, o + n) for o, n in zip(box.offset, box.shape, strict=True))] += 1
        for name, count in holders.items():
            if "norm" in name or name.endswith(("o_proj.bias", "down_proj.bias")):
                assert (count == degree).all(), name
            elif "k_proj" in name or "v_proj" in name:
                assert (count >= 1).all(), name
            else:
                assert (count == 1).all(), name


def test_kv_heads_follow_their_query_heads():
    config = tiny.config("qwen3", num_attention_heads=8, num_key_value_heads=2)
    for rank in range(4):
        layout = models.layout(config, rank, 4)
        attention = "model.layers.1.self_attn"
        assert layout[f"{attention}.q_proj.weight"].box == Box((20 * rank, 0), (20, 24))
        assert layout[f"{attention}.k_proj.weight"].box == Box((10 * (rank // 2), 0), (10, 24))
        assert layout[f"{attention}.k_norm.weight"].box == Box((0,), (10,))


def test_uneven_degrees_are_as_even_as_possible():
    config = tiny.config("qwen3", num_attention_heads=32, num_key_value_heads=8)
    units = [models.layout(config, rank, 7).units for rank in range(7)]
    assert [len(u["heads"]) for u in units] == [5, 5, 5, 5, 4, 4, 4]
    assert [list(u["kv_heads"]) for u in units] == [[0, 1], [1, 2], [2, 3], [3, 4], [5], [6], [7]]
    assert [len(u["mlp"]) for u in units] == [6, 6, 5, 5, 5, 5, 5]


@pytest.mark.parametrize("tied", [True, False])
def test_tied_names_share_one_tensor(tied):
    shards = models.layout(tiny.config("llama", tie_word_embeddings=tied), 1, 3).allocate(torch.bfloat16)
    head = shards["lm_head.weight"]
    assert (head.tensor is shards["model.embed_tokens.weight"].tensor) == tied
    assert (head.tensor.dtype, head.global_shape, head.box) == (
        torch.bfloat16,
        (53, 24),
        Box((18, 0), (18, 24)),
    )


def test_bad_input_names_its_cause():
    with pytest.raises(LayoutError, match="quantised"):
        models.Generator(tiny.config("llama", quantization_config={"quant_method": "gptq"}))
    with pytest.raises(LayoutError, match=r"num_key_value_heads \(4\) must divide"):
        models.layout(tiny.config("llama", num_key_value_heads=4))
    with pytest.raises(TypeError, match="AutoConfig"):
        models.layout("a/name")
    for rank, world_size in [(2, 2), (-1, 2), (0, 0)]:
        with pytest.raises(LayoutError, match=f"rank {rank} is not in a group of {world_size}"):
            models.layout(tiny.config("llama"), rank, world_size)
    with pytest.raises(LayoutError, match=r"builds no model from this 'llama'.*rl_bridge\.Shard"):
        models.layout(tiny.config("llama", hidden_act="none"))
    with pytest.raises(LayoutError, match="has 3 boxes"):
        _ = models.layout(tiny.config("gpt2"), 0, 2)["transformer.h.0.attn.c_attn.weight"].box


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("llama", {"pp": 3}, "pp=3 needs .* 2 layers"),
        ("llama", {"pp": 0}, "pp must be a whole number"),
        ("llama", {"tp": 1.5}, "tp must be a whole number"),
        ("llama", {"tp": 3}, "tp=3 does not divide"),
        ("llama", {"ep": 2}, "without experts"),
        ("mixtral", {"ep": 3, "pp": 2}, "more than the 2 ranks of a stage"),
        ("llama", {"plan": {"layers.*.qkv": "colwise"}}, "matches no module"),
        ("llama", {"plan": {"q_proj": "diagonal"}}, "from the style 'diagonal'"),
        ("llama", {"plan": {"q_proj": ("colwise", "head")}}, "units among"),
        ("llama", {"plan": {"up_proj": ("colwise", "heads")}}, "37 .* not made of whole units"),
        ("llama", {"plan": ["q_proj"]}, "plan must be a mapping"),
        ("mixtral", {"plan": {"experts.down_proj": "colwise"}}, "packed experts"),
    ],
)
def test_bad_degrees_and_plans_name_their_cause(variant, options, message):
    with pytest.raises(LayoutError, match=message):
        models.layout(tiny.config(variant), 0, 4, **options)


def test_stages_and_expert_groups_may_be_uneven():
    units = [models.layout(tiny.config("qwen3_moe"), rank, 7, pp=2, ep=3).units for rank in range(7)]
    assert [list(u["layers"]) for u in units] == [[0, 1]] * 4 + [[2]] * 3
    assert [len(u["heads"]) for u in units] == [2, 2, 1, 1, 2, 2, 2]
    assert [list(u["experts"]) for u in units] == [[0, 1], [0, 1], [2, 3], [4], [0, 1], [2, 3], [4]]
    assert [len(u["expert_mlp"]) for u in units] == [4, 3, 7, 7, 7, 7, 7]


def test_attention_is_copied_where_tp_is_less_than_the_stage():
    units = [models.layout(tiny.config("mixtral"), rank, 4, tp=2, ep=4).units for rank in range(4)]
    assert [list(u["heads"]) for u in units] == [[0, 1, 2], [3, 4, 5]] * 2
    assert [list(u["experts"]) for u in units] == [[0, 1], [2], [3], [4]]


def test_the_configs_plan_decides_what_is_split_and_a_changed_config_is_read_again():
    config, name = tiny.config("llama"), "model.layers.0.mlp.up_proj.weight"
    assert models.layout(config, 0, 2)[name].shape == (19, 24)
    config.base_model_tp_plan = {k: v for k, v in config.base_model_tp_plan.items() if "mlp" not in k}
    assert models.layout(config, 0, 2)[name].shape == (37, 24)
    config.intermediate_size = 5
    assert models.layout(config, 0, 2)[name].shape == (5, 24)
