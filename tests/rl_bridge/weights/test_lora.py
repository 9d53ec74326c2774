"""Trainer models as they come, and LoRA both ways, against PEFT's own merge and its own saved files."""

import copy
import functools
import itertools
import time

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rl_bridge import LayoutError
from rl_bridge._weights import resolve
from rl_bridge.blocking import Publisher, Subscriber
from transport._runtime import inject

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.tensor([[1, 5, 9, 2]])
compiled = functools.partial(torch.compile, backend="eager")  # the same wrapper, without loading the compiler


def llama(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=48,
        intermediate_size=300,
        num_hidden_layers=2,
        num_attention_heads=4,
        attention_bias=True,
    )
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def gpt2(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=50, n_embd=48, n_layer=2, n_head=4, n_positions=8)
    return transformers.GPT2LMHeadModel(config).to(dtype).eval()


def config(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 7, "target_modules": "all-linear", **options})


def train(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.1)
    return model.eval()


def adapted(model, **options):
    return train(peft.get_peft_model(model, config(**options)))


def merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def blank(tensors):
    return {name: torch.full_like(tensor, 7) for name, tensor in tensors.items()}


def differing(tensors, expected):
    return [name for name, tensor in expected.items() if not torch.equal(tensors[name], tensor)]


def sync(url, source, target, **options):
    with Subscriber(url, target) as subscriber, Publisher(url, linger=0, **options) as publisher:
        update = publisher.publish(source, version=1)
        subscriber.sync(timeout=20)
        return update.wait(20).bytes_sent


class ValueHead(nn.Module):
    """With the attributes of TRL's wrapper."""

    def __init__(self, model):
        super().__init__()
        self.pretrained_model, self.v_head = model, nn.Linear(48, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("base", "options"),
    [
        (llama, {}),
        (llama, {"use_rslora": True, "rank_pattern": {"q_proj": 9}, "alpha_pattern": {"up_proj": 3}}),
        (
            llama,
            {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"], "bias": "all"},
        ),
        (gpt2, {"fan_in_fan_out": True}),
    ],
)
def test_the_generator_gets_the_merge_and_the_trainer_is_untouched(url, base, options, dtype):
    model, generator = adapted(base(dtype=dtype), **options), base(1, dtype)
    with Subscriber(url, generator) as subscriber, Publisher(url) as publisher:
        for version in range(3):
            before = copy.deepcopy(train(model).state_dict())
            publisher.publish(model, version=version)
            subscriber.sync(timeout=20)
            assert not differing(generator.state_dict(), merged(model))
            assert not differing(model.state_dict(), before)
    if dtype is torch.float32:
        torch.testing.assert_close(generator(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    "state", ["two of three", "bf16 adapter", "merged", "disabled", "no wrapper", "narrowed"]
)
def test_what_travels_is_what_the_model_computes_with(url, state):
    model, options = adapted(llama(dtype=torch.bfloat16), modules_to_save=["lm_head"]), {}
    expected = merged(model)
    if state == "two of three":
        model = adapted(llama(dtype=torch.bfloat16))
        for name in "second", "idle":
            model.add_adapter(
                name, config(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
            )
        model.base_model.set_adapter(["second", "default"])
        expected = merged(model)
    elif state == "bf16 adapter":
        expected = merged(model.bfloat16())
    elif state == "merged":
        model.merge_adapter()
    elif state == "disabled":
        model.base_model.disable_adapter_layers()
        expected = llama(dtype=torch.bfloat16).state_dict()
    elif state == "no wrapper":
        model = model.get_base_model()
    else:
        expected = {name: tensor.bfloat16() for name, tensor in merged(model.float()).items()}
        options = {"dtype": torch.bfloat16}
    sync(url, model, target := blank(expected), **options)
    assert not differing(target, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: adapted(llama(), use_dora=True), "q_proj.*DoRA"),
        (lambda: adapted(llama(), lora_bias=True), "lora_bias"),
        (lambda: adapted(llama()).to(torch.float8_e4m3fn), "quantised"),
        (lambda: adapted(nn.Sequential(nn.Conv2d(2, 2, 3)), target_modules=["0"]), "Conv2d"),
        (lambda: adapted(llama(), trainable_token_indices=[1]), "TrainableTokens"),
        (lambda: peft.get_peft_model(llama(), peft.IA3Config()), "ia3"),
        (
            lambda: peft.get_peft_model(
                llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            ),
            "prompt learning",
        ),
    ],
)
def test_what_cannot_be_merged_is_refused(url, make, message):
    with Publisher(url) as publisher, pytest.raises(LayoutError, match=message):
        publisher.publish(make(), version=1)


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"], "bias": "lora_only"},
        {"use_dora": True, "bias": "all"},
    ],
)
def test_the_adapter_alone_has_the_names_that_peft_saves(url, options):
    model, generator = adapted(llama(), **options), peft.get_peft_model(llama(), config(**options)).eval()
    saved = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert resolve(model).keys() == resolve(model.get_base_model()).keys() == saved.keys()
    sent = sync(url, compiled(ValueHead(model)), generator, lora="adapter")
    assert sent == sum(tensor.nbytes for tensor in saved.values())
    assert torch.equal(generator(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_that_is_not_the_whole_change_is_refused(url):
    model = adapted(llama())
    with Publisher(url, lora="adapter") as publisher:
        with pytest.raises(LayoutError, match="needs a PEFT model"):
            publisher.publish(llama(), version=1)
        model.get_base_model().model.norm.weight.requires_grad_()
        with pytest.raises(LayoutError, match=r"norm.weight' is trained.*modules_to_save"):
            publisher.publish(model, version=1)
        model.merge_adapter()
        with pytest.raises(LayoutError, match="unmerge_adapter"):
            publisher.publish(model, version=1)
        model.unmerge_adapter()
        model.add_adapter("second", config())
        model.base_model.set_adapter(["default", "second"])
        with pytest.raises(LayoutError, match="set_adapter"):
            publisher.publish(model, version=1)
    with Publisher(url, snapshot=False) as publisher, pytest.raises(ValueError, match="snapshot=False"):
        publisher.publish(model, version=1)


def test_wrappers_nest_in_any_order_and_a_value_head_is_not_sent(url):
    model = adapted(llama(), modules_to_save=["lm_head"])
    expected = merged(model)
    layers = model.get_base_model().model.layers
    layers[0] = compiled(checkpoint_wrapper(layers[0]))
    up = layers[1].mlp.up_proj
    up.base_layer, up.lora_A["default"] = map(checkpoint_wrapper, (up.base_layer, up.lora_A["default"]))
    target = blank(expected)
    orders = itertools.permutations([compiled, checkpoint_wrapper, ValueHead])
    with Subscriber(url, target) as subscriber, Publisher(url) as publisher:
        for version, order in enumerate(orders):
            wrapped = model
            for wrap in order:
                wrapped = wrap(wrapped)
            update = publisher.publish(wrapped, version=version)
            subscriber.sync(timeout=20)
            assert not differing(target, expected)
            assert update.wait(20).bytes_sent == sum(tensor.nbytes for tensor in expected.values())
            for tensor in target.values():
                tensor.zero_()


def test_pipeline_stages_that_each_hold_some_layers(url):
    model = adapted(llama())
    expected, (first, middle, last) = merged(model), (copy.deepcopy(model) for _ in range(3))
    for stage in first, middle, last:
        base = stage.get_base_model()
        base.model.layers = base.model.layers[1:] if stage is middle else base.model.layers[: stage is first]
        if stage is not first:
            base.model.embed_tokens = None
        if stage is not last:
            base.model.norm = base.lm_head = None
    with (
        Subscriber(url, target := blank(expected)) as subscriber,
        Publisher(url, rank=0, world_size=2) as outer,
        Publisher(url, rank=1, world_size=2, rename={"model.layers.0": "model.layers.1"}) as inner,
    ):
        outer.publish([first, last], version=1)
        inner.publish(middle, version=1)
        subscriber.sync(timeout=20)
    assert not differing(target, expected)


@pytest.mark.parametrize(
    "rename",
    [
        {"policy.": "", "critic": None, "policy.x.1": "one", "policy.x.0.w": "zero"},
        {"policy.x.0.w": "zero", "policy.x.1.w": "one.w", "policy.x.10.w": "x.10.w"}.get,
    ],
)
def test_rename(url, rename):
    source = {name: torch.rand(3) for name in ("policy.x.0.w", "policy.x.1.w", "policy.x.10.w")}
    expected = dict(zip(("zero", "one.w", "x.10.w"), source.values(), strict=True))
    sync(url, {**source, "critic.steps": "not a tensor"}, target := blank(expected), rename=rename)
    assert not differing(target, expected)


def test_a_miss_or_a_clash_fails_before_any_write(url):
    model, generator = compiled(adapted(llama())), llama(1)
    with pytest.raises(LayoutError, match=r"both 'model.layers.0.*and 'model.layers.1"):
        sync(url, model, generator, rename={"model.layers.1": "model.layers.0"})
    with pytest.raises(LayoutError, match=r"'lm_head.weight'; the nearest names are \['head.weight'"):
        sync(url, model, generator, rename={"lm_head": "head"})
    with pytest.raises(LayoutError, match="two tensors are called"):
        sync(url, [model, model], generator)
    with pytest.raises(TypeError, match="rename gave 3"):
        sync(url, model, generator, rename=lambda name: 3)
    assert not differing(generator.state_dict(), llama(1).state_dict())


@pytest.mark.parametrize("options", [{"rename": 3}, {"rename": {"a": 3}}, {"lora": True}, {"fp8": "yes"}])
def test_bad_arguments_are_named(url, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Publisher(url, **options)


def test_frozen_weights_travel_once_however_fast_the_link_is(url):
    torch.manual_seed(0)
    model = adapted(nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 16)), target_modules=["1"])
    target, sent = blank(merged(model)), []
    with Subscriber(url, target) as subscriber, Publisher(url, backend="tcp") as publisher:
        for version in range(5):
            update = publisher.publish(train(model), version=version)
            with inject("delta.received", lambda _: time.sleep(0.05)):  # dense would be faster
                subscriber.sync(timeout=20)
            assert not differing(target, merged(model))
            sent.append(update.wait(20).bytes_sent)
    assert max(sent[1:]) < target["1.weight"].nbytes + 200


def test_a_model_with_packed_experts_is_merged_under_its_checkpoint_names(url):
    def mixtral(seed):
        torch.manual_seed(seed)
        sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 3}
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))

    model, generator = adapted(mixtral(0), target_modules=["q_proj", "o_proj"]), mixtral(1)
    sync(url, model, generator)
    assert not differing(generator.state_dict(), merged(model))
