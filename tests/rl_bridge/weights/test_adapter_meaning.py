"""An adapter is applied only where it gives the trainer's logits."""

import peft
import pytest
import torch

from rl_bridge import LayoutError
from rl_bridge.blocking import Publisher, Subscriber
from tests.rl_bridge.weights.test_lora import TOKENS, adapted, config, llama, sync

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tuned():
    model = llama()
    model.model.layers[1].mlp.down_proj.weight.data.mul_(1.001)
    return model


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        (llama, {"lora_alpha": 28}, "scaling 1.75 on the trainer, but with scaling 7 here"),
        (llama, {"use_rslora": True}, "scaling 3.5 here"),
        (llama, {"alpha_pattern": {"v_proj": 1}}, r"v_proj.lora_A.weight' is applied with"),
        (llama, {"target_modules": ["q_proj"]}, r"the trainer's adapter has '\S+k_proj"),
        (lambda: llama(seed=1), {}, "another base"),
        (lambda: llama(seed=1, dtype=torch.bfloat16), {}, "another base"),
        (tuned, {}, r"another base: '\S+layers.1.mlp.down_proj.weight'"),
    ],
)
def test_an_adapter_that_would_mean_something_else_is_refused(url, base, options, message):
    generator = peft.get_peft_model(base(), config(**options)).eval()
    before = generator(TOKENS).logits
    with pytest.raises(LayoutError, match=message):
        sync(url, adapted(llama()), generator, lora="adapter")
    assert torch.equal(generator(TOKENS).logits, before)


def test_a_rounded_base_will_do_until_it_is_discarded(url):
    model, generator = adapted(llama()), peft.get_peft_model(llama(dtype=torch.bfloat16), config()).eval()
    with Subscriber(url, generator) as subscriber, Publisher(url, lora="adapter", linger=0) as publisher:
        publisher.publish(model, 1)
        subscriber.sync(timeout=20)
        torch.testing.assert_close(generator(TOKENS).logits.float(), model(TOKENS).logits, atol=0.03, rtol=0)
        generator.lm_head.weight.data.zero_()
        with pytest.raises(LayoutError, match="another base"):
            subscriber.sync(min_version=1, timeout=20)


def saved(model):
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def trainable(model):
    return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


@pytest.mark.parametrize(
    ("source", "destination"), [(saved, None), (None, saved), (saved, saved), (trainable, trainable)]
)
def test_a_mapping_of_a_models_tensors_is_checked_as_the_model_is(url, source, destination):
    def synced(base, **options):
        generator = peft.get_peft_model(base, config(**options)).eval()
        weights = destination(generator) if destination else generator
        sync(url, source(model) if source else model, weights, lora="merged" if source else "adapter")
        return generator(TOKENS).logits

    model = adapted(llama())
    assert torch.equal(synced(llama()), model(TOKENS).logits)
    with pytest.raises(LayoutError, match="scaling 7 here"):
        synced(llama(), lora_alpha=28)
    with pytest.raises(LayoutError, match="another base"):
        synced(llama(seed=1))
    with pytest.raises(LayoutError, match="the trainer's adapter has"):
        synced(llama(), target_modules=["q_proj"])


def test_a_whole_state_dict_brings_its_base_along(url):
    model, generator = adapted(llama()), peft.get_peft_model(llama(seed=1), config()).eval()
    sync(url, model.state_dict(), generator.state_dict())
    assert torch.equal(generator(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_without_its_model_is_taken_only_as_plain_tensors(url):
    model, generator = adapted(llama()), peft.get_peft_model(llama(), config()).eval()
    file = {name: tensor.clone() for name, tensor in saved(model).items()}
    with pytest.raises(LayoutError, match=r"without its scaling.*get_peft_model_state_dict"):
        sync(url, file, generator)
    sync(url, file, saved(generator))
    assert torch.equal(generator(TOKENS).logits, model(TOKENS).logits)
