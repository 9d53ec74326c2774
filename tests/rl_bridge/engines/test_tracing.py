"""Loaders of many styles: a push leaves what the loader itself makes of the full tensors."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from resilience._layout import whole
from rl_bridge._engines import LOOK
from rl_bridge._engines.geometry import locate
from rl_bridge.blocking import Publisher
from rl_bridge.vllm import Replicas
from tests.rl_bridge.engines.toy_engine import ToyModel, ToyServer


def _twice(self, p, w):
    p[:2], p[2:] = w[:2], w[:2]


def _derived(self, p, w):
    p.copy_(w[:4])
    self.derived = p.sum(0)


def _masked(self, p, w):
    p.copy_(w[:4])
    p[1].zero_()


def _replaced(self, p, w):
    p.data = w[4:8].clone()


def _assembled(self, p, w):
    buffer = torch.zeros(4, 6)
    buffer[:2] = w[2:4]
    p.copy_(buffer)


# From a tensor of 12 by 6 into a parameter of 4 by 6: the loader, the rows fetched, and whether it is run again.
LOADERS = {
    "sliced": (lambda self, p, w: p.copy_(w[4:8].to(p.device)), 4, False),
    "transposed": (lambda self, p, w: p.t().copy_(w[8:].t()), 4, False),
    "twice": (_twice, 2, False),
    "interleaved": (lambda self, p, w: p.view(2, 2, 6).copy_(w[4:8].view(2, 2, 6).transpose(0, 1)), 4, True),
    "strided": (lambda self, p, w: p.copy_(w[1:9:2]), 7, True),
    "flattened": (lambda self, p, w: p.view(-1).copy_(w.flatten()[3:27]), 5, True),
    "broadcast": (lambda self, p, w: p.copy_(w[5]), 1, True),
    "scaled": (lambda self, p, w: p.copy_(w[:4].double() * 2), 4, True),
    "changed in place": (lambda self, p, w: p.copy_(w[:4].add_(1)), 4, True),
    "reordered": (lambda self, p, w: p.copy_(w[torch.tensor([7, 1, 3, 0])]), 12, True),
    "value read": (lambda self, p, w: p.fill_(w[2, 3].item()), 12, True),
    "numpy": (lambda self, p, w: p.copy_(torch.from_numpy(w.numpy()[:4])), 12, True),
    "derived": (_derived, 4, True),
    "masked": (_masked, 4, True),
    "replaced": (_replaced, 12, True),
    "assembled": (_assembled, 2, True),
}


class Loader(torch.nn.Module):
    def __init__(self, load):
        super().__init__()
        self.load, self.derived = load, torch.zeros(6)
        self.first, self.w, self.last = (
            torch.nn.Linear(6, 4, bias=False).requires_grad_(False) for _ in range(3)
        )

    def load_weights(self, weights):
        for name, weight in weights:
            parameter = self.get_parameter(name)
            self.load(self, parameter, weight) if name == "w.weight" else parameter.copy_(weight[:4])

    def state(self):
        return torch.cat([*self.parameters(), self.derived[None]])


@pytest.mark.parametrize("style", LOADERS)
def test_a_loader(url, style):
    load, rows, reloaded = LOADERS[style]
    model = ToyModel(Loader(load))
    expected = copy.deepcopy(model.module)
    begin = model.begin

    def untouched():
        assert torch.equal(model.module.state(), expected.state())
        begin()

    model.begin = untouched
    with ToyServer(lambda _: [model], ranks=1) as server, Publisher(url, linger=0, delta=False) as publisher:
        replicas = Replicas(server.url)
        for version in 1, 2:
            weights = {f"{name}.weight": torch.randn(12, 6) for name in ("first", "w", "last")}
            replicas.push(publisher.publish(weights, version))
            expected.load_weights(weights.items())
            assert torch.equal(model.module.state(), expected.state())
        assert json.loads(server.ask(LOOK)[0])["bytes_fetched"] == 2 * (8 + rows) * 6 * 4
    assert model.loaded == ["w.weight"] * reloaded


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.randoms())
def test_a_located_box_holds_every_element_of_its_view(shape, random):
    full = view = torch.arange(torch.Size(shape).numel()).view(shape)
    for _ in range(3):
        dim, other = random.randrange(view.ndim), random.randrange(view.ndim)
        start = random.randrange(view.shape[dim])
        options = [
            view[(slice(None),) * dim + (slice(start, start + random.randint(1, 9), random.randint(1, 2)),)]
        ]
        options += [view.transpose(dim, other), view.unsqueeze(dim), view.flatten()]
        options += [view.unflatten(dim, (2, -1))] if view.shape[dim] % 2 == 0 else []
        view = random.choice([v for v in options if v.untyped_storage() is full.untyped_storage()])
    box, order = locate(view, tuple(shape))
    part = full[box.slices(whole(shape))]
    assert set(view.flatten().tolist()) <= set(part.flatten().tolist())
    if order:
        strides = [1 if dim is None else view.stride(dim) for dim in order]
        assert view.numel() == box.numel
        assert torch.equal(view.as_strided(box.shape, strides), part)
