"""What a model is built for: its rank's units, and the collectives of its replica."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from .._collectives import Collectives
from .._errors import LayoutError
from .._layout import Shard
from ._units import FusedSplit, Seat, boxes, unit_map, view


class Place:
    """One rank of one replica at one degree. Its collectives always use the present epoch's process group."""

    def __init__(
        self,
        replica: int,
        seat: Seat,
        cuts: Mapping[str, FusedSplit | None],
        group: Collectives,
        *,
        initial: bool,
    ) -> None:
        self.replica, self.rank, self.degree, self.device = replica, seat.rank, seat.degree, group.device
        self.initial = initial
        """Whether training starts from what is built here. Otherwise its values are about to be overwritten."""
        self._seat, self._cuts, self._group = seat, cuts, group

    def units(self, count: int) -> list[int]:
        """This rank's share of so many units, in the order in which they lie in its tensors."""
        return [unit for part in unit_map(count, *self._seat[:2])[self.rank] for unit in part]

    def take(self, name: str, full: torch.Tensor) -> torch.Tensor:
        """A copy of this rank's part of a full tensor that is split like the parameter `name`."""
        if (cut := self._cut(name)) is None:
            return full.detach().clone(memory_format=torch.contiguous_format)
        self._check(name, full, cut, cut.size, "the full tensor")
        parts = [full.detach().narrow(cut.dim, part.start, len(part)) for part in cut.held(self._seat)]
        return torch.cat(parts or [full.detach().narrow(cut.dim, 0, 0)], cut.dim).contiguous()

    def shards(self, name: str, local: torch.Tensor) -> list[Shard]:
        """Views of this rank's tensor, so that the ranks of a replica give each element exactly once."""
        shape, cut = self._full_shape(name, local), self._cut(name)
        owned = boxes(shape, cut, self._seat, owned=True)
        return [Shard(view(local, cut, self._seat, box), shape, box.offset) for box in owned]

    def copy_to_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        """Before a layer whose outputs are split: the tensor itself, whose gradient is summed over the ranks."""
        return _copy(tensor, self)

    def sum_over_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        """After a layer whose inputs are split: the sum over the ranks, whose gradient passes unchanged."""
        return _sum(tensor, self)

    def all_reduce(self, tensor: torch.Tensor, op: Literal["sum", "max"] = "sum") -> torch.Tensor:
        """The sum or the maximum over the replica's ranks, as a new tensor without a gradient."""
        return self._group.all_reduce(tensor.detach().clone(memory_format=torch.contiguous_format), op)

    def _cut(self, name: str) -> FusedSplit | None:
        if name not in self._cuts:
            raise LayoutError(
                f"splits has no {name!r}: give it a Split, or None if every rank holds all of it"
            )
        return self._cuts[name]

    def _full_shape(self, name: str, local: torch.Tensor) -> tuple[int, ...]:
        if (cut := self._cut(name)) is None:
            return tuple(local.shape)
        held = sum(map(len, cut.held(self._seat)))
        self._check(name, local, cut, held, f"the part of rank {self.rank} of {self.degree}")
        return (*local.shape[: cut.dim], cut.size, *local.shape[cut.dim + 1 :])

    @staticmethod
    def _check(name: str, tensor: torch.Tensor, cut: FusedSplit, size: int, what: str) -> None:
        if tensor.shape[cut.dim : cut.dim + 1] != (size,):
            raise LayoutError(
                f"{name!r} has the shape {tuple(tensor.shape)}, but by its Split {what} has {size} elements "
                f"along dimension {cut.dim}"
            )


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        context.place = place
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.place.all_reduce(gradient), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        return place.all_reduce(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


_copy: Callable[[torch.Tensor, Place], torch.Tensor] = _Copy.apply
_sum: Callable[[torch.Tensor, Place], torch.Tensor] = _Sum.apply
