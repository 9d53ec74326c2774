"""`rl-bridge plan`, against checkpoints that transformers saves and sums that can be done by hand."""

import json
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from resilience._layout.boxes import whole
from resilience._layout.checks import check
from resilience._layout.layout import ShardLayout
from resilience._layout.manifest import merge
from resilience._layout.planner import everything, plan
from rl_bridge import models
from rl_bridge._tools.checkpoints.reading import Checkpoint
from rl_bridge._tools.cli import app
from rl_bridge._tools.plan import text
from rl_bridge._tools.plan.model import build, load
from rl_bridge._tools.plan.parallel import Parallel, Placement

SMALL = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "vocab_size": 50,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
LATENT = {
    "num_key_value_heads": 6,
    "moe_intermediate_size": 12,
    "n_routed_experts": 5,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "q_lora_rank": 10,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
}
LLAMA = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "vocab_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "tie_word_embeddings": True,
}
NORMS = 2 * 9 * 1024
BYTES = 2 * (8192 * 1024 + 4 * (4 * 1024 * 1024 + 3 * 1024 * 4096)) + NORMS


def run(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def column(made, side, key):
    return [rank[key] for rank in made[side]["ranks"]]


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path / "config.json"


@pytest.mark.parametrize(
    ("model_type", "more"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
        ("qwen3", {}),
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 8, "decoder_sparse_step": 2}),
        ("deepseek_v3", LATENT),
        ("deepseek_v3", {**LATENT, "q_lora_rank": None, "attention_bias": True}),
    ],
)
def test_a_config_gives_the_tensors_that_transformers_saves(tmp_path, model_type, more):
    config = transformers.AutoConfig.for_model(model_type, **{**SMALL, **more})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path, max_shard_size="60KB")
    saved = {name: t for file in tmp_path.glob("*.safetensors") for name, t in load_file(file).items()}
    for source in (tmp_path / "config.json", tmp_path):
        model = load([str(source)])
        shapes = {
            name: t.shape for name, t in model.tensors.items() if not (model.tied and "lm_head" in name)
        }
        assert shapes == {name: t.shape for name, t in saved.items()}
        assert model.nbytes == sum(t.nbytes for t in saved.values())


@pytest.mark.parametrize("degree", [1, 4, 7])
def test_tensor_parallel_ranks_are_those_of_the_generator(degree):
    config = transformers.AutoConfig.for_model("llama", **SMALL, attention_bias=True, mlp_bias=True)
    for rank, layout in enumerate(Placement(build(config.to_dict(), {})).layouts(Parallel(tp=degree))):
        expected = {
            name: (p.box,) * bool(p.box.numel) for name, p in models.layout(config, rank, degree).items()
        }
        assert {name: entry.boxes for name, entry in layout.entries.items()} == expected


@pytest.mark.parametrize(
    ("spec", "copies"),
    [
        ("fsdp=7", 1),
        ("replicas=2,fsdp=3", 2),
        ("pp=3,fsdp=2,tp=2", 1),
        ("fsdp=4,tp=2,ep=4", 1),
        ("ep=3", 1),
        ("pp=2,dp=4,tp=2,ep=4", 2),
    ],
)
def test_a_layout_covers_the_model_and_the_command_counts_what_the_planner_would_fetch(
    tmp_path, spec, copies
):
    config = {"model_type": "kimi_k2", **SMALL, **LATENT}
    model = build(config, {})
    held = {str(rank): layout for rank, layout in enumerate(Placement(model).layouts(Parallel.parse(spec)))}
    assert all(ShardLayout(layout.entries.values()).encoded == layout.encoded for layout in held.values())
    for name in (name for name in model.tensors if ".experts." in name):
        count = torch.zeros(model.tensors[name].shape)
        for box in (b for lay in held.values() if name in lay.entries for b in lay.entries[name].boxes):
            count[box.slices(whole(count.shape))] += 1
        assert count.eq(copies).all()

    sent, pieces = Counter(), []
    for wanted in Placement(model).layouts(Parallel.parse("tp=4,ep=2")):
        check(wanted, merge(held))
        reads = plan(wanted, everything(wanted), held, cast=True, seed=wanted.digest.hex()).reads
        sent.update({holder: sum(2 * use.piece.box.numel for use in uses) for holder, uses in reads.items()})
        pieces.append(sum(map(len, reads.values())))
    (tmp_path / "config.json").write_text(json.dumps(config))
    made = report(tmp_path, "--trainer", spec, "--generator", "tp=4,ep=2")
    assert column(made, "trainer", "sent_bytes") == [sent[rank] for rank in held]
    assert column(made, "generator", "pieces") == pieces


@pytest.mark.parametrize(("model_type", "method"), [("deepseek_v3", "fp8"), ("gpt_oss", "mxfp4")])
def test_a_quantised_config_is_planned_as_plain_weights_and_says_so(config, model_type, method):
    plain = {"model_type": model_type, "dtype": "bfloat16", **SMALL, **LATENT}
    config.write_text(json.dumps(plain))
    expected = report(config, "--generator", "tp=2")["generator"]
    config.write_text(json.dumps(plain | {"quantization_config": {"quant_method": method}}))
    made = report(config, "--generator", "tp=2")
    assert made["generator"] == expected
    assert "quantised checkpoint" in made["notes"][0]


def test_replicas_form_a_chain_behind_one_copy(config):
    made = report(config, "--generator", "replicas=6", "--link", "1Gbit", "--copy-rate", "5GB/s")
    assert column(made, "trainer", "sent_bytes") == [BYTES]
    assert column(made, "generator", "received_bytes") == [BYTES] * 6
    assert column(made, "generator", "sent_bytes") == [BYTES] * 5 + [0]
    assert made["lower_bound_seconds"] == BYTES / 125e6
    expected = (BYTES + 5 * (4 << 20)) / (0.9564 * 125e6) + 2 * BYTES / 5e9
    assert made["predicted_seconds"] == pytest.approx(expected, rel=1e-4)
    assert "1.00 times the lower bound" in run(config, "--generator", "replicas=6").stdout


@pytest.mark.parametrize("generator", ["replicas=3,per_host=3", "tp=2,per_host=2", "pp=2,per_host=2"])
def test_a_host_pulls_each_byte_once(config, generator):
    made = report(config, "--trainer", "fsdp=2", "--generator", generator, "--link", "1GB/s")
    assert made["lower_bound_seconds"] == BYTES / 1e9
    assert BYTES <= made["busiest_link"]["bytes"] <= BYTES + NORMS  # too few to be worth sharing
    assert made["relay_hops"] == 0


def test_a_slow_trainer_link_is_the_busiest_and_a_dtype_scales_the_bytes(config):
    made = report(config, "--trainer", "fsdp=2", "--trainer-link", "1MB/s", "--dtype", "float32")
    assert (made["busiest_link"]["side"], made["busiest_link"]["bytes"]) == ("trainer", BYTES)
    assert made["lower_bound_seconds"] == BYTES / 1e6


def test_a_header_is_enough_and_packed_experts_are_spread(tmp_path):
    path = tmp_path / "w.safetensors"
    save_file({"layers.0.experts.w": torch.zeros(6, 4, 4), "step": torch.zeros((), dtype=torch.int64)}, path)
    path.write_bytes(path.read_bytes()[: -6 * 64 - 8])
    made = report(path, "--generator", "ep=4", "--dtype", "float16")
    assert column(made, "generator", "weight_bytes") == [72, 72, 40, 40]
    whole_header = path.read_bytes()
    for content, message in [
        (whole_header[:40], "cut off"),
        (b"", "cut off"),
        (whole_header.replace(b"F32", b"F33"), "dtype F33"),
        (whole_header.replace(b"[6,4,4]", b"[-6,44]"), "malformed"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        path.write_bytes(content)
        assert message in run(path).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(config, encoding):
    config.write_text(json.dumps(LLAMA, indent=2), encoding=encoding, newline="\r\n")
    assert report(config)["model_bytes"] == BYTES


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "no file or folder"),
        ("", [], "is empty"),
        (json.dumps(LLAMA)[:50], [], "cut off"),
        ("[1]", [], "one JSON object"),
        ('{"vocab_size": 1, "vocab_size": 2}', [], "twice"),
        ('{"model_type": "llama"}', [], "hidden_size"),
        ('{"weight_map": {"w": "lost.safetensors"}}', [], "lost.safetensors"),
        ({"model_type": "homemade"}, [], "safetensors files"),
        ({"vocab_size": -1}, [], "vocab_size"),
        ({"num_hidden_layers": 10**9}, [], "num_hidden_layers"),
        ({"num_key_value_heads": 3}, [], "must divide"),
        ({"dtype": "bf16"}, [], "--dtype"),
        ({}, ["--dtype", "int8"], "floating-point"),
        ({}, ["--link", "100"], "with a unit"),
        ({}, ["--link", "0Gbit"], "with a unit"),
        ({}, ["--trainer", "hsdp=4"], "HSDP is replicas with fsdp"),
        ({}, ["--trainer", "tp=0"], "from 1"),
        ({}, ["--trainer", "fsdp=4,ep=3"], "ep must divide"),
        ({}, ["--generator", "ep=2"], "has none"),
        ({}, ["--generator", "pp=5"], "4 layers"),
    ],
)
def test_bad_input_is_named(tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "c.json").write_text(content if isinstance(content, str) else json.dumps(LLAMA | content))
    result = run(tmp_path / "c.json", *options)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_bits_and_bytes_are_told_apart():
    rates = ["8Gbit", "8 gbps", "8Gb/s", "1GB/s", "1000 MBps", "1GiB/s"]
    assert [text.rate(rate) for rate in rates] == [1e9] * 5 + [2**30]


@pytest.mark.parametrize(
    ("index", "single", "chosen"),
    [
        ("model.safetensors.index.json", True, "single"),
        (None, True, "single"),
        ("model.safetensors.index.json", False, "listed"),
        ("other.safetensors.index.json", False, "listed"),
    ],
)
def test_plan_and_publish_choose_the_same_files_of_a_folder(tmp_path, index, single, chosen):
    save_file({"listed": torch.zeros(2)}, tmp_path / "model-00001-of-00001.safetensors")
    save_file({"stray": torch.zeros(2)}, tmp_path / "consolidated.safetensors")
    if index:
        listing = {"weight_map": {"listed": "model-00001-of-00001.safetensors"}}
        (tmp_path / index).write_text(json.dumps(listing))
    if single:
        save_file({"single": torch.zeros(2)}, tmp_path / "model.safetensors")
    assert list(load([str(tmp_path)]).tensors) == list(Checkpoint(str(tmp_path)).tensors) == [chosen]
