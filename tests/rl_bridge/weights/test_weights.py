import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from resilience import LayoutError
from rl_bridge import Shard
from rl_bridge._weights import resolve
from rl_bridge.blocking import Publisher
from tests.rl_bridge.sync.test_exact import job


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scratch", torch.ones(2), persistent=False)
        self.register_buffer("absent", None)
        self.register_module("gone", None)


def test_a_module_gives_what_its_state_dict_has():
    model = Model()
    expected = model.state_dict(keep_vars=True)
    resolved = resolve(model)
    assert list(resolved) == list(expected)
    assert {"head.weight", "module.1.num_batches_tracked"} <= resolved.keys()
    for name, (shard,) in resolved.items():
        assert shard.tensor is expected[name]
        assert shard.global_shape == expected[name].shape
        assert shard.offset == (0,) * shard.tensor.ndim


def test_a_replaced_parameter_is_seen():
    model = Model()
    resolve(model)
    model.head.weight = nn.Parameter(torch.zeros(7, 4))
    assert resolve(model)["head.weight"][0].tensor is model.head.weight


def test_shards_keep_their_boxes():
    fused = torch.zeros(4, 3)
    parts = (Shard(fused[:2], (8, 3), (0, 0)), Shard(fused[2:], (8, 3), (4, 0)))
    empty = Shard(torch.zeros(0, 3), (8, 3), (8, 0))
    assert resolve({"a": parts, "b": list(parts), "c": empty}) == {"a": [*parts], "b": [*parts], "c": [empty]}


def test_a_mapping_loses_only_unambiguous_wrapper_names():
    names = ["_orig_mod.module.0._checkpoint_wrapped_module._orig_mod.w", "my_orig_mod.w", "a._orig_mod"]
    assert list(resolve(dict.fromkeys(names, torch.ones(1)))) == ["module.0.w", *names[1:]]


def test_only_real_wrappers_lose_their_names_in_a_module():
    assert list(resolve(nn.ModuleDict({"_orig_mod": nn.Linear(1, 1, bias=False)}))) == ["_orig_mod.weight"]


def test_names_that_clash():
    with pytest.raises(LayoutError, match=r"two tensors are called 'a\.w'"):
        resolve({"a.w": torch.ones(1), "a._orig_mod.w": torch.ones(1)})
    wrapper = nn.DataParallel(nn.Linear(1, 1))
    wrapper.bias = nn.Parameter(torch.ones(1))
    with pytest.raises(LayoutError, match="two tensors are called 'bias'"):
        resolve(wrapper)


def test_modules_in_a_mapping_take_their_keys_as_prefixes(url):
    trained, serving = ({"policy": Model(), "critic.": nn.Linear(4, 1), "step": torch.rand(1)} for _ in "ab")
    with job(url, [serving]) as sync:
        sync(trained)
    assert {"policy.embed.weight", "critic.bias", "step"} <= resolve(trained).keys()
    for key in "policy", "critic.":
        torch.testing.assert_close(serving[key].state_dict(), trained[key].state_dict(), rtol=0, atol=0)
    assert serving["step"] == trained["step"]


def test_a_stream_that_changes_a_parameter_after_yielding_it_is_refused(url):
    layer = nn.Linear(40, 40)

    def merged():
        layer.weight.data += 1
        yield "weight", layer.weight
        layer.weight.data -= 1

    with Publisher(url) as publisher, pytest.raises(LayoutError, match=r"'weight'.*detach"):
        publisher.publish(merged(), 1)


def test_pairs_are_read_once_even_from_a_stream_that_reuses_its_buffer(url):
    trained, serving = (nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))) for _ in "ab")

    def stream(wrap=lambda t: t):
        buffer = torch.empty(4, 4)
        for name, parameter in trained.named_parameters():
            yield name, wrap(buffer.copy_(parameter.detach()))

    class Export:
        def __iter__(self):
            return stream()

    whole = stream(lambda t: Shard(t, (4, 4), (0, 0)))
    halves = stream(lambda t: [Shard(t[top : top + 2], (4, 4), (top, 0)) for top in (0, 2)])

    with job(url, [serving.named_parameters()]) as sync:
        for pairs in (
            stream(),
            whole,
            halves,
            Export(),
            trained.named_parameters(),
            trained.state_dict().items(),
        ):
            for parameter in trained.parameters():
                parameter.data.normal_()
            sync(pairs)
            torch.testing.assert_close(serving.state_dict(), trained.state_dict(), rtol=0, atol=0)


class Tagged(torch.Tensor):
    pass


class LoadableParameter(nn.Parameter):
    pass


@pytest.mark.parametrize("make", [lambda t: t.as_subclass(Tagged), LoadableParameter])
@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: Shard(t, (6,), (3,))])
def test_a_subclass_with_storage_becomes_a_plain_alias(make, wrap):
    live = make(torch.zeros(3))
    before = live._version
    (shard,) = resolve({"w": wrap(live)})["w"]
    assert type(shard.tensor) is torch.Tensor
    shard.tensor.fill_(2)
    assert live.tolist() == [2, 2, 2]
    assert live._version == before + 1


class WeightWithDynamicFloat8CastTensor(torch.Tensor):
    """A stand-in for torchao's. With torchao installed, transformers would import it in every test process."""

    def __new__(cls, tensor):
        made = torch.Tensor._make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype)
        made._tensor = tensor
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def test_float8_training_gives_the_weights_in_high_precision():
    inner = torch.ones(3)
    assert resolve({"w": WeightWithDynamicFloat8CastTensor(inner)})["w"][0].tensor is inner


def freed():
    tensor = torch.ones(8)[2:]
    tensor.untyped_storage().resize_(0)
    return tensor


def part(size=4, dtype=torch.float32):
    return Shard(torch.ones(2, dtype=dtype), (size,), (0,))


def marked(**attributes):
    parameter = nn.Parameter(torch.ones(2))
    vars(parameter).update(attributes)
    return parameter


BAD = {
    "tensor-parallel": (LayoutError, lambda: marked(tensor_model_parallel=True, allreduce=True)),
    "share of the experts": (LayoutError, lambda: marked(tensor_model_parallel=False, allreduce=False)),
    "bitsandbytes": (LayoutError, lambda: marked(quant_state=object())),
    "meta device": (LayoutError, lambda: torch.ones(2, device="meta")),
    "meta": (LayoutError, lambda: [Shard(torch.ones(2, device="meta"), (2,), (0,))]),
    "sparse_coo": (LayoutError, lambda: torch.eye(2).to_sparse()),
    "sparse_csr": (LayoutError, lambda: torch.eye(2).to_sparse_csr()),
    "quantized": (LayoutError, lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8)),
    "nested": (LayoutError, lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])),
    "TwoTensor": (LayoutError, lambda: TwoTensor(torch.ones(2), torch.ones(2))),
    "not initialised": (LayoutError, nn.UninitializedParameter),
    "freed": (LayoutError, freed),
    "empty list": (LayoutError, list),
    "global shape": (LayoutError, lambda: [part(4), part(5)]),
    "dtype": (LayoutError, lambda: [part(), part(dtype=torch.bfloat16)]),
    "ndarray": (TypeError, lambda: torch.ones(2).numpy()),
    "NoneType": (TypeError, lambda: None),
    "item of type Tensor": (TypeError, lambda: [torch.ones(2)]),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_value_is_named(cause):
    error, make = BAD[cause]
    with warnings.catch_warnings(action="ignore"):
        value = make()
    with pytest.raises(error, match=cause) as caught:
        resolve({"good": torch.ones(1), "layer.w": value})
    assert "'layer.w'" in str(caught.value)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({}, LayoutError, "no tensors in this dict"),
        (nn.ReLU(), LayoutError, "no tensors in this ReLU"),
        ({3: torch.ones(1)}, TypeError, "the name 3 is of type int"),
        (nn.Linear(1, 1).parameters(), TypeError, "item of type Parameter.*named_parameters"),
        ({"fc.weight": torch.empty(0)}, LayoutError, "'fc.weight' is an empty placeholder"),
        (torch.ones(1), TypeError, "not Tensor"),
    ],
)
def test_bad_weights(weights, error, message):
    with pytest.raises(error, match=message):
        resolve(weights)


def test_resolving_imports_nothing():
    code = """
import sys, torch
from rl_bridge._weights import resolve
model, before = torch.nn.Sequential(torch.nn.Linear(1, 1)), set(sys.modules)
assert len(resolve(model)) == len(resolve(model.state_dict())) == 2
print(sorted(set(sys.modules) - before | {"torch._dynamo", "torch.distributed.tensor"} & before))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
