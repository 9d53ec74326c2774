"""Training ranks in real processes, with declared faults, and the single-process run that they must match."""

import contextlib
import functools
import threading
from dataclasses import dataclass, field
from pathlib import Path

import torch

from resilience import ntp
from rl_bridge import models
from tests.fault_points import arm, die
from tests.procs import until
from tests.rl_bridge.models import tiny

BATCH = 7


@dataclass(frozen=True)
class Run:
    degrees: tuple
    steps: int = 20
    variant: str = "llama"
    changes: tuple = ()
    clip: float | None = None
    options: dict = field(default_factory=dict)
    stalled: tuple = ()  # the seats that have a short lease
    whole_at: int | None = None  # before this step, a reduced job waits for its replacements
    reached: Path | None = None  # made at that step

    def full_model(self):
        model = tiny.model(self.variant, **dict(self.changes)).requires_grad_().train()
        for parameter in model.parameters():
            parameter.data *= 0.4
        return model

    @functools.cached_property
    def config(self):
        return tiny.config(self.variant, **dict(self.changes))

    def tokens(self, step):
        return torch.randint(
            self.config.vocab_size, (BATCH, 6), generator=torch.Generator().manual_seed(step)
        )


def optimizer_of(model):
    # With the usual eps, Adam turns the rounding noise in a gradient that should be 0 into a full step.
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)


def loss_of(model, optimizer, tokens, step):
    optimizer.param_groups[0]["lr"] = 3e-3 / (1 + step / 10)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def reference(run, sizes=None):
    """transformers' own model in one process: each step's loss, the last gradients, and the last weights."""
    model, losses = run.full_model(), []
    optimizer = optimizer_of(model)
    for step in range(run.steps):
        optimizer.zero_grad()
        loss = loss_of(model, optimizer, run.tokens(step)[: sizes and sizes[step]], step)
        loss.backward()
        if run.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), run.clip)
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: p.grad for name, p in model.named_parameters()}, model.state_dict()


class Rank:
    """`fault` is a phase, the step in which it comes, and what happens then."""

    def __init__(self, url, run, replica, rank, fault=None):
        self.run, self.fault, self.trainer = run, fault, None
        self.losses, self.degrees, self.gradients, self.attempts, self.sizes = {}, {}, {}, 0, {}
        self.config = run.config
        arm("vote.starting", lambda: self.reach("commit: not begun"))
        arm("vote.last_sum", lambda: self.reach("commit: others may have finished"))
        options = {"bucket_bytes": 6000, "timeout": 60, "batch": BATCH} | run.options
        if (replica, rank) in run.stalled:
            options["lease"] = 2
        splits = models.splits(self.config)
        self.trainer = ntp.Trainer(
            url, splits, self.build, degrees=run.degrees, replica=replica, rank=rank, **options
        )

    def reach(self, phase):
        if self.fault and self.fault[0] == phase and self.trainer.steps >= self.fault[1]:
            action, self.fault = (*self.fault, die)[2], None
            action(self)

    def build(self, place):
        self.reach("build")
        weights = self.run.full_model().state_dict() if place.initial else None
        model = models.trainable(self.config, place, weights)
        optimizer = optimizer_of(model)
        model.model.layers[1].register_forward_pre_hook(lambda *_: self.reach("forward"))
        model.model.layers[1].input_layernorm.weight.register_hook(lambda _: self.reach("backward"))
        optimizer.register_step_pre_hook(lambda *_: self.reach("before the optimizer"))
        optimizer.register_step_post_hook(lambda *_: self.reach("after the optimizer"))
        return model, optimizer

    def compute(self, step):
        self.attempts += 1
        self.sizes[step.index] = step.samples
        tokens = self.run.tokens(step.index)[step.samples].to(step.place.device)
        step.backward(loss_of(step.model, step.optimizer, tokens, step.index))
        self.reach("after backward")
        if self.run.clip:
            step.clip_grad_norm(self.run.clip)
        self.gradients = {name: p.grad.cpu().numpy().copy() for name, p in step.model.named_parameters()}

    def step(self):
        trainer = self.trainer
        self.reach("between steps")
        if trainer.steps == self.run.whole_at and self.run.reached:
            self.run.reached.touch()
        if trainer.steps == self.run.whole_at and trainer.degrees != self.run.degrees:
            until(lambda: trainer._core.outgrown or trainer._core.ended, 60)
        loss = trainer.step(self.compute)
        self.losses[trainer.steps - 1], self.degrees[trainer.steps - 1] = loss, trainer.degrees

    def result(self):
        """Each tensor whole, with NaN where this rank holds nothing of it."""
        place, shapes = (
            self.trainer.place,
            {n: t.shape for n, t in self.run.full_model().state_dict().items()},
        )

        def spread(tensors):
            found = {}
            for name, local in tensors.items():
                full = torch.full(shapes[name], torch.nan)
                where = place.take(name, torch.arange(full.numel()).view(full.shape))
                full.view(-1)[where] = torch.as_tensor(local).cpu()
                found[name] = full.numpy()
            return found

        return Result(
            self.losses,
            self.degrees,
            spread(self.gradients),
            spread(self.trainer.model.state_dict()),
            self.attempts,
            self.sizes,
            self.trainer.goodput.read(),
        )


@dataclass
class Result:
    losses: dict
    degrees: dict
    gradients: dict
    weights: dict
    attempts: int
    samples: dict
    goodput: ntp.Goodput


def train(parent, url, run, replica, rank, fault=None):
    me = Rank(url, run, replica, rank, fault)
    me.parent = parent
    with me.trainer as trainer:
        while trainer.steps < run.steps:
            me.step()
        return me.result()


def soon(seconds, me):
    me.fault = "between steps", me.run.whole_at - 2, die  # at the latest
    threading.Timer(seconds, die).start()


def after(seconds):
    return functools.partial(soon, seconds)


def start(spawn, url, run, faults=None, main=train):
    seats = [(replica, rank) for replica, degree in enumerate(run.degrees) for rank in range(degree)]
    return {seat: spawn(main, url, run, *seat, (faults or {}).get(seat)) for seat in seats}


def barrier(trainer):
    """Within a replica. The first rank through may close its links, which can cut the others' last message off."""
    with contextlib.suppress(ntp.CollectiveError):
        trainer.place.all_reduce(torch.zeros(1))


def start_all(spawn, main, url, degrees):
    """`main` gets its seat as arguments for a trainer."""
    return [
        spawn(main, url, {"degrees": degrees, "replica": replica, "rank": rank})
        for replica, degree in enumerate(degrees)
        for rank in range(degree)
    ]


def assert_same(results, part, expected):
    """Every copy of an element has the same bits, some rank has one, and it is the reference's to rounding."""
    for name, full in expected.items():
        copies = torch.stack([torch.from_numpy(getattr(result, part)[name]) for result in results])
        low, high = copies.nan_to_num(torch.inf).amin(0), copies.nan_to_num(-torch.inf).amax(0)
        assert torch.equal(low, high), name
        torch.testing.assert_close(low, full, rtol=1e-4, atol=1e-5, msg=lambda text, n=name: f"{n}: {text}")


def assert_matches(run, results, sizes=None):
    losses, gradients, weights = reference(run, sizes)
    for result in results:
        steps = sorted(result.losses)
        torch.testing.assert_close(
            [result.losses[s] for s in steps], [losses[s] for s in steps], rtol=1e-5, atol=0
        )
        assert steps[-1] == run.steps - 1
    assert_same(results, "gradients", gradients)
    assert_same(results, "weights", weights)
