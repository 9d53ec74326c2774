"""One attempt at one training step."""

import math
from collections.abc import Callable

import torch
from torch import nn

from ._groups import ProcessGroups
from ._place import Place
from ._state import TrainingState


class Step:
    """What the function given to `Trainer.step` works with. It must call `backward` exactly once."""

    def __init__(
        self,
        index: int,
        samples: range,
        state: TrainingState,
        groups: ProcessGroups,
        sync: Callable[[torch.Tensor], None],
        *,
        first: bool,
    ) -> None:
        self.index = index
        """How many steps have been applied before this one."""
        self.samples = slice(samples.start, samples.stop)
        """This replica's part of the global batch."""
        self.model: nn.Module = state.model
        self.optimizer: torch.optim.Optimizer = state.optimizer
        self.place: Place = state.place
        self._state, self._groups, self._sync, self._first = state, groups, sync, first
        self._loss: torch.Tensor | None = None

    def backward(self, loss: torch.Tensor) -> None:
        """`loss` is the mean over `samples`. Afterwards each `.grad` is that of the mean over the global batch.

        For micro-batches, call `loss.backward()` yourself on all but the last.
        """
        if self._loss is not None:
            raise RuntimeError(
                "step.backward was called twice; use loss.backward() for earlier micro-batches"
            )
        self._sync(loss)
        self._loss = loss.detach()

    def clip_grad_norm(self, max_norm: float) -> float:
        """Scale the gradients so that the whole model's have at most this 2-norm. Returns their norm before."""
        if self._loss is None:
            raise RuntimeError("call step.backward before step.clip_grad_norm")
        if not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, not {max_norm!r}")
        gradients = {name: t.grad for name, t in self._state.distinct.items() if t.grad is not None}
        # One replica's figure serves all, or rounding would let the replicas drift apart.
        owned = [s.tensor for n, g in gradients.items() if self._first for s in self.place.shards(n, g)]
        norms = [
            torch.linalg.vector_norm(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in owned
        ]
        squares = torch.stack(norms).double().square().sum() if norms else torch.zeros(())
        norm = math.sqrt(self._groups.total(squares.reshape(1))[0])
        if not (scale := max_norm / (norm + 1e-6)) >= 1:
            torch._foreach_mul_(list(gradients.values()), scale)
        return norm
