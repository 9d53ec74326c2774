"""Modules, their state dicts and their saved folders, against what transformers itself writes and loads."""

import copy
import gc
import itertools

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import core_model_loading as loading

from rl_bridge import LayoutError, Shard, models
from rl_bridge._tools.plan.model import load
from rl_bridge._weights import resolve
from rl_bridge._weights.tracing import trace
from rl_bridge._weights.views import Views

from . import sweep, tiny

TYPES = "qwen3_5 qwen3_next qwen3_vl_moe deepseek_v3 glm4_moe gpt_oss gemma3 qwen2_5_vl kimi_k25"


@pytest.mark.parametrize("model_type", TYPES.split())
def test_a_module_its_state_dict_and_its_saved_folder_are_interchangeable(model_type, tmp_path):
    model = sweep.tiny(model_type)
    files = sweep.saved(model, tmp_path)
    sweep.check(model, files)
    sweep.check_layout(model.config, files)
    planned = load([str(tmp_path / "config.json")])
    assert {name: planned.tensors[name].shape for name in files} == {n: t.shape for n, t in files.items()}


def test_a_loaded_model_has_the_names_of_the_checkpoint_that_it_came_from(tmp_path):
    sweep.tiny("qwen3_5").save_pretrained(tmp_path / "full")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "full")
    files = sweep.saved(text, tmp_path / "text")
    assert "model.language_model.norm.weight" in files.keys() - text.state_dict().keys()
    sweep.check(text, files)


def test_a_copy_of_a_state_dict_is_recognised_and_keeps_its_names_when_the_model_is_gone():
    model, other = tiny.model("mixtral"), tiny.model("qwen3_moe")
    copied, expected = copy.deepcopy(model.state_dict()), tiny.checkpoint(model).keys()
    sweep.sync(copied, serving := sweep.scrambled(tiny.model("mixtral")))
    sweep.assert_equal(serving.state_dict(), copied)
    both = {f"{key}.{n}": t for key, m in (("a", model), ("b", other)) for n, t in m.state_dict().items()}
    assert resolve(both).keys() == resolve({"a": model, "b": other}).keys()
    assert resolve(copied).keys() == expected
    del model, serving, both
    gc.collect()
    assert resolve(copied).keys() == expected


def test_a_state_dict_that_has_outlived_its_model_is_named_as_the_cause():
    orphan = tiny.model("mixtral", num_hidden_layers=4).state_dict()
    gc.collect()
    with pytest.raises(LayoutError, match=r"state_dict\(\).*only while its model is alive"):
        sweep.sync(orphan, {"model.layers.0.block_sparse_moe.gate.weight": torch.zeros(8, 24)})
    model = tiny.model("mixtral", num_hidden_layers=4)  # the remedy must work in the same process
    assert resolve(model.state_dict()).keys() == tiny.checkpoint(model).keys()


def test_fresh_copies_do_not_cost_a_search_of_the_heap_at_every_step(monkeypatch):
    def copies():
        halves = torch.zeros(4).split(2)
        return {"a.b.c.copy": torch.zeros(2), "a.b.c.first": halves[0], "a.b.c.second": halves[1]}

    resolve(earlier := copies())
    monkeypatch.setattr(gc, "get_referrers", lambda *_: pytest.fail("it searched again"))
    assert resolve(copies()).keys() == earlier.keys()


def test_models_with_the_same_names_and_other_checkpoints_are_told_apart():
    alive = []
    for model_type in "llama", "exaone", "llama":  # EXAONE is built as a Llama.
        alive.append(model := sweep.tiny(model_type))
        assert resolve(model.state_dict()).keys() == tiny.checkpoint(model).keys()


@pytest.mark.parametrize("model_type", ["deepseek_v3", "glm4_moe"])
def test_what_a_model_keeps_in_float32_is_not_narrowed(model_type, tmp_path):
    trained = sweep.tiny(model_type)
    trained.save_pretrained(tmp_path)
    serving = type(trained).from_pretrained(tmp_path, dtype=torch.bfloat16)
    expected = copy.deepcopy(serving.state_dict())
    assert {tensor.dtype for tensor in expected.values()} == {torch.bfloat16, torch.float32}
    for weights in trained, trained.state_dict():
        sweep.sync(weights, sweep.scrambled(serving), dtype=torch.bfloat16)
        sweep.assert_equal(serving.state_dict(), expected)


PACKED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),  # experts saved one by one
        ("gpt_oss", PACKED),  # saved packed
        ("qwen3_vl_moe", PACKED),  # saved packed and transposed
        ("kimi_k25", {"target_modules": r".*vision.*\.[qv]_proj"}),  # saved fused with K, and permuted
    ],
)
def test_lora_is_merged_through_a_conversion(model_type, options):
    base = sweep.tiny(model_type)
    serving, before = copy.deepcopy(base), copy.deepcopy(base.state_dict())
    trained = peft.get_peft_model(base, peft.LoraConfig(r=3, init_lora_weights=False, **options))
    sweep.sync(trained, sweep.scrambled(serving))
    merged = trained.merge_and_unload().state_dict()
    changed = [name for name in before if not torch.equal(before[name], merged[name])]
    assert any("vision" in name or ".experts." in name for name in changed)
    torch.testing.assert_close(serving.state_dict(), merged, rtol=0, atol=1e-6)


def test_a_conversion_that_is_no_view_travels_only_between_modules(tmp_path, caplog):
    trained, serving = (tiny.model("llama", tie_word_embeddings=False) for _ in "ab")
    for model in trained, serving:
        model._weight_conversions = [
            loading.WeightConverter("lm_head.weight", "lm_head.weight", [loading.Inkling2UnpadVocab()])
        ]
        model.config.vocab_size += 3
    sweep.sync(trained, sweep.scrambled(serving))
    sweep.assert_equal(serving.state_dict(), trained.state_dict())
    assert "'lm_head.weight' and 0 more tensors is no view" in caplog.text
    with pytest.raises(LayoutError, match=r"publishes 'lm_head.weight'.*lm_head.weight.unconverted"):
        sweep.sync(trained, sweep.saved(trained, tmp_path))


STEPS = [
    lambda x, y: (x.transpose(0, -1), y.transpose(0, -1)),
    lambda x, y: torch.cat([x, y], -1).chunk(2, 0),
    lambda x, y: torch.stack([x, y], 1).flatten(0, 1).chunk(2),
    lambda x, y: (x.unflatten(0, (2, -1)).transpose(0, 1).reshape(x.shape), y),
    lambda x, y: (y[..., ::2], x[..., 1::2]),
    lambda x, y: torch.cat([x, y])[[1, 0, 3, 2]].chunk(2),
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=2), st.tuples(*[st.integers(0, 4)] * 3))
def test_traced_views_of_any_shards_are_what_the_function_computes(steps, corner):
    def function(tensors):
        pair = tensors["x"], tensors["y"]
        for step in steps:
            pair = step(*pair)
        return {"a": pair[0][:], "b": pair[1][:]}

    sources = dict(zip("xy", torch.arange(1.0, 257).view(2, 4, 4, 8), strict=True))
    expected, found = function(sources), trace(function, {name: t.shape for name, t in sources.items()})
    made = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    for name, slices in found.sliced.items():
        spans = itertools.product(*((slice(0, at), slice(at, None)) for at in corner))
        shards = [Shard(sources[name][s].clone(), (4, 4, 8), [at.start for at in s]) for s in spans]
        for new, views in Views(slices).of(shards).items():
            for view in views:
                tiny.cut(made[new], view).add_(view.tensor)
    assert not found.computed
    sweep.assert_equal(made, expected)


def test_a_layout_says_what_stays_whole_and_splits_packed_experts():
    config = transformers.GptOssConfig(num_hidden_layers=2)
    layout, layer = models.layout(config, 3, 4, ep=2), "model.layers.1"
    assert f"{layer}.self_attn.q_proj.weight" in layout.whole  # transformers' plan has no entry for it
    part = layout[f"{layer}.mlp.experts.gate_up_proj"]  # gate and up alternate, so pairs stay together
    assert (part.box.offset, part.shape) == ((64, 0, 2880), (64, 2880, 2880))
    part = layout[f"{layer}.mlp.experts.down_proj"]
    assert (part.box.offset, part.shape) == ((64, 1440, 0), (64, 1440, 2880))

    layout = models.layout(transformers.Gemma3Config(), 1, 2, pp=2)
    assert layout.units["layers"] == range(13, 26)
    assert all(name in layout.whole for name in layout if "vision" in name)
    layout = models.layout(transformers.DeepseekV3Config(num_hidden_layers=1), 2, 3)
    assert layout["model.layers.0.self_attn.kv_b_proj.weight"].shape == (42 * 256, 512)


@pytest.mark.parametrize(
    ("model_type", "quantisation"),
    [
        ("deepseek_v3", {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
        ("gpt_oss", {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    ],
)
def test_a_quantised_config_gives_the_layout_of_what_a_trainer_publishes(model_type, quantisation):
    model = sweep.tiny(model_type)
    config = copy.deepcopy(model.config)
    config.quantization_config = quantisation
    sweep.sync(model, weights := models.layout(config, 1, 2).allocate())
    assert weights.keys() == tiny.checkpoint(model).keys()
    tiny.assert_exact(weights, tiny.checkpoint(model))
    assert config.quantization_config == quantisation


def test_rows_that_are_permuted_at_their_real_size():
    """Kimi K2.5's vision tower saves Q and K with their rows in pairs, which makes 1,153 boxes of one tensor."""
    config = sweep.tiny("kimi_k25").config
    vision = config.vision_config
    vision.hidden_size, vision.num_attention_heads, vision.num_hidden_layers = 1152, 16, 1
    trained, serving = (transformers.AutoModelForImageTextToText.from_config(config) for _ in "ab")
    assert max(map(len, resolve(trained).values())) == 1153
    sweep.sync(trained, serving)
    sweep.assert_equal(serving.state_dict(), trained.state_dict())
