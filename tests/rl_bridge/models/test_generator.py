"""The generator against transformers' unsharded model. Ranks are threads here, joined by real Gloo groups."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.distributed import HashStore

from resilience import LayoutError
from rl_bridge import models

from . import tiny

PROMPTS = [[1, 5, 0, 3, 4, 2, 5], [4], [3, 3, 1]]


def on_every_rank(model, degree, call):
    store = HashStore()
    groups = [models.Collectives(store, rank, degree, timeout=30) for rank in range(degree)]
    try:
        generators = [models.Generator(model.config, group) for group in groups]
        for generator in generators:
            tiny.fill(generator, model.state_dict())
        with ThreadPoolExecutor(degree) as pool:
            return list(pool.map(call, generators))
    finally:
        for group in groups:
            group.abort()


def check_against(model, degree, prompts, count, tolerance):
    logits = [model(torch.tensor([prompt])).logits[0] for prompt in prompts]
    tokens = [tiny.greedy(model, prompt, count) for prompt in prompts]
    results = on_every_rank(
        model, degree, lambda g: (g.logits(prompts), g.generate(prompts, count, temperature=0))
    )
    for their_logits, their_tokens in results:
        torch.testing.assert_close(their_logits, logits, atol=tolerance, rtol=0)
        assert their_tokens == tokens


@pytest.mark.parametrize("degree", [1, 2, 4, 7])  # With 6 heads: whole, even, uneven, and a rank with none.
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_and_greedy_tokens_match(variant, degree):
    check_against(tiny.model(variant), degree, PROMPTS, count=4, tolerance=1e-4)


def test_smollm2_at_an_uneven_degree():
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(tiny.SMOL).encode("The capital of France is")
    check_against(model.requires_grad_(False), 4, [prompt], count=2, tolerance=1e-3)


def test_ranks_sample_the_same_tokens_from_the_right_distribution():
    model = tiny.model("llama")
    results = on_every_rank(model, 3, lambda g: g.generate([[7]] * 4000, 1, temperature=2, seed=g.group.rank))
    assert results[0] == results[1] == results[2]
    seen = torch.tensor(results[0]).flatten().bincount(minlength=53) / 4000
    expected = (model(torch.tensor([[7]])).logits[0, -1] / 2).softmax(0)
    assert ((seen.sqrt() - expected.sqrt()).abs() < 5 / (2 * 4000**0.5)).all()  # five standard deviations


def test_a_seed_gives_the_same_tokens_at_any_degree_and_stop_ends_a_row():
    model = tiny.model("qwen3")
    [free] = on_every_rank(model, 1, lambda g: g.generate(PROMPTS, 6, seed=1))
    stop = free[0][2]
    stopped = on_every_rank(model, 5, lambda g: g.generate(PROMPTS, 6, seed=1, stop={stop}))[0]
    assert stopped == [row[: row.index(stop) + 1] if stop in row else row for row in free]


def test_writing_to_the_shards_changes_the_model():
    model = tiny.model("llama")
    generator = models.Generator(model.config, dtype=torch.bfloat16)
    for shard in generator.values():
        shard.tensor.fill_(float("nan"))
    with pytest.raises(FloatingPointError, match="never synced"):
        generator.generate(PROMPTS, 1)
    tiny.fill(generator, model.state_dict())
    expected = model(torch.tensor(PROMPTS[:1])).logits[0]
    assert (generator.logits(PROMPTS)[0] - expected).norm() < 0.06 * expected.norm()  # bf16 gives 1 to 3%


def test_bad_input_names_its_cause():
    generator = models.Generator(tiny.config("llama"))
    for prompts in [[], [[]], [1, 2], ["text"]]:
        with pytest.raises(ValueError, match="non-empty lists of token ids"):
            generator.logits(prompts)
    with pytest.raises(ValueError, match="token id 53 is outside"):
        generator.generate([[53]], 1)
    with pytest.raises(ValueError, match=r"temperature \(-1\)"):
        generator.generate([[1]], 1, temperature=-1)


@pytest.mark.parametrize("variant", tiny.OTHERS)
def test_other_architectures_are_refused(variant):
    with pytest.raises(LayoutError, match=f"decodes only llama, .* not '{variant}'"):
        models.Generator(tiny.config(variant))
