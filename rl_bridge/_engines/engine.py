"""What an engine's plug-in provides inside a worker."""

import abc
import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import torch


class Model(abc.ABC):
    """A module with the engine's `load_weights`, and the steps that the engine takes around a reload."""

    module: Any
    in_place: bool
    """Whether `begin` leaves the parameters as `load_weights` fills them, so that others can fill them too."""
    ties_head: bool
    """Whether the output head is the input embedding."""
    shares_checkpoint: bool = False
    """For a draft: whether its weights are among the main model's, as multi-token-prediction layers are."""

    @abc.abstractmethod
    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds a trace. It may put stand-ins in the place of parameters: the tracer puts the live ones back."""

    @abc.abstractmethod
    def begin(self) -> None:
        """Called in the pause, before any write. It may follow a reload that has failed."""

    @abc.abstractmethod
    def finish(self, weights: list[tuple[str, torch.Tensor]], settled: Collection[str]) -> None:
        """Load `weights`, and redo all that follows a load. The `settled` parameters need no loading."""


class Engine(abc.ABC):
    """One worker process of an inference engine. It is called on the thread that runs the model."""

    @abc.abstractmethod
    def models(self) -> Sequence[Model]:
        """The main model and then any drafts. Raises, naming the setting, if they cannot be updated."""

    @abc.abstractmethod
    def asleep(self) -> frozenset[str]:
        """The kinds of memory that are unmapped now. The weights' is called "weights"."""

    @abc.abstractmethod
    def lost(self, parameter: str) -> bool:
        """Whether this parameter has lost its value unless a push writes it, as after a dummy start."""

    @abc.abstractmethod
    def details(self) -> dict[str, Any]:
        """For this engine's `Server`, as JSON."""

    @abc.abstractmethod
    def updating(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds the reload of all the models."""
