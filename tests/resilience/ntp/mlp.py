"""A model that its user has split. It needs no transformers."""

import torch
from torch import nn

from resilience import ntp

HIDDEN = 10
SPLITS = {"gate_up": [ntp.Split(0, HIDDEN)] * 2, "down": ntp.Split(1, HIDDEN), "unused": None, "frozen": None}


def full_weights():
    torch.manual_seed(0)
    shapes = {"gate_up": (2 * HIDDEN, 4), "down": (4, HIDDEN), "unused": (3,), "frozen": (4,)}
    return {name: torch.randn(shape, dtype=torch.float64) / 3 for name, shape in shapes.items()}


def module(tensors):
    model = nn.ParameterDict({name: nn.Parameter(t, name != "frozen") for name, t in tensors.items()})
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def build(place):
    return module({name: place.take(name, full).to(place.device) for name, full in full_weights().items()})


def loss_of(model, inputs, total=lambda x: x):
    gate, up = (inputs @ model["gate_up"].T).chunk(2, -1)
    return (total((gate.sigmoid() * up) @ model["down"].T) + model["frozen"] - inputs).square().mean()


def inputs_of(step):
    return torch.randn(12, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def compute(step):
    """Two micro-batches."""
    inputs = inputs_of(step.index)[step.samples].to(step.place.device)
    losses = [
        loss_of(step.model, p, step.place.sum_over_ranks) * len(p) / len(inputs) for p in inputs.chunk(2)
    ]
    losses[0].backward()
    step.backward(losses[1] + losses[0].detach())


def trainer_for(url, **changes):
    options = {"splits": SPLITS, "build": build, "degrees": (1,), "replica": 0, "rank": 0, "batch": 12}
    return ntp.Trainer(url, **options | changes)


def reference_losses(steps):
    (model, optimizer), losses = module(full_weights()), []
    for step in steps:
        optimizer.zero_grad()
        (loss := loss_of(model, inputs_of(step))).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
