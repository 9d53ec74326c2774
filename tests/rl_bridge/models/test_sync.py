"""Each architecture through a real sync, against the full tensors and transformers' own logits."""

import pytest
import torch
import transformers

from rl_bridge import models
from tests.rl_bridge.sync.test_exact import job

from . import sharded, tiny

TOKENS = [1, 5, 0, 3, 4, 2, 5]
# With 6 heads and 5 experts: even, uneven, a rank without heads, and stages of 3 and 2 ranks.
DEGREES = [(2, {}), (4, {}), (7, {}), (5, {"pp": 2})]
SPARSE = [(5, {"ep": 5}), (3, {"ep": 2}), (6, {"ep": 6}), (7, {"pp": 2, "ep": 3})]


def engine(config, world_size, **options):
    """For each rank its layout, and tensors of its own that are full of NaN."""
    ranks = []
    for rank in range(world_size):
        layout = models.layout(config, rank, world_size, **options)
        tensors = {name: torch.full(part.shape, torch.nan) for name, part in layout.items()}
        ranks.append((layout, tensors | {second: tensors[first] for second, first in layout.tied.items()}))
    return ranks


def sync_and_check(url, model, ranks):
    weights, full = [layout.shards(tensors) for layout, tensors in ranks], tiny.checkpoint(model)
    with job(url, weights) as sync:
        sent = sync(model)
    assert set().union(*weights) == set(full)
    for shards in weights:
        tiny.assert_exact(shards, full)
    return sent


@pytest.mark.parametrize(
    ("variant", "world_size", "options"),
    # test_layout.py and test_generator.py have the dense variants at the other degrees.
    [(variant, *degrees) for n, variant in enumerate(tiny.VARIANTS) for degrees in DEGREES[n % 2 :: 2]]
    + [(variant, *degrees) for variant in tiny.OTHERS for degrees in DEGREES]
    + [(variant, *degrees) for variant in ("mixtral", "qwen3_moe") for degrees in SPARSE],
    ids=str,
)
def test_shards_are_exact_and_logits_match(url, variant, world_size, options):
    model = tiny.model(variant)
    ranks = engine(model.config, world_size, **options)
    sync_and_check(url, model, ranks)
    expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(sharded.logits(model.config, ranks, TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "even", "uneven"), [(tiny.SMOL, 3, 4), ("openai-community/gpt2", 2, 5)])
def test_real_weights(url, name, even, uneven):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokens = list(range(500, 5000, 700))
    # Two engines in one group, so that one snapshot serves both.
    ranks = engine(model.config, even) + engine(model.config, uneven)
    sync_and_check(url, model, ranks)
    expected = model(torch.tensor([tokens])).logits[0]
    for own in ranks[:even], ranks[even:]:
        torch.testing.assert_close(sharded.logits(model.config, own, tokens), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
def test_a_stage_that_wants_only_the_tied_head_gets_it_and_tied_bytes_travel_once(url, variant):
    model = tiny.model(variant)
    table = model.get_input_embeddings().weight
    embedding = next(name for name, tensor in model.named_parameters() if tensor is table)
    first, last = (models.layout(model.config, rank, 2, pp=2).allocate() for rank in range(2))
    both = models.layout(model.config).allocate()
    assert (first.keys() & last.keys(), embedding in first, "lm_head.weight" in last) == (set(), True, True)
    everything = sum(tensor.nbytes for tensor in model.parameters())
    with job(url, [first, last, both]) as sync:
        for _ in range(3):
            table.neg_()
            assert sync(model) == 2 * everything + table.nbytes
            for shards in first, last, both:
                tiny.assert_exact(shards, model.state_dict())


def test_an_unlisted_architecture_follows_transformers_plan(url):
    model = tiny.model("granite", attention_multiplier=0.5)  # Llama's scale for heads of 4
    ranks = engine(model.config, 5, pp=2)
    sync_and_check(url, model, ranks)
    expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(sharded.logits(model.config, ranks, TOKENS), expected, atol=1e-4, rtol=0)


def test_an_architecture_with_fused_checkpoint_tensors_is_described_by_a_plan(url):
    plan = {
        "self_attn.qkv_proj": ("colwise", "heads", "kv_heads", "kv_heads"),
        "self_attn.o_proj": "rowwise",
        "mlp.gate_up_proj": ("colwise", "mlp", "mlp"),
        "mlp.down_proj": "rowwise",
    }
    model = tiny.model("phi3")
    ranks = engine(model.config, 4, plan=plan)
    sync_and_check(url, model, ranks)
    for layout, w in ranks:
        q, kv = (4 * len(layout.units[axis]) for axis in ("heads", "kv_heads"))
        for layer in layout.units["layers"]:
            attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
            qkv = w[f"{attention}.qkv_proj.weight"].split([q, kv, kv])
            w |= {f"{attention}.{n}_proj.weight": t for n, t in zip("qkv", qkv, strict=True)}
            w[f"{mlp}.gate_proj.weight"], w[f"{mlp}.up_proj.weight"] = w[f"{mlp}.gate_up_proj.weight"].chunk(
                2
            )
    expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(sharded.logits(model.config, ranks, TOKENS), expected, atol=1e-4, rtol=0)
