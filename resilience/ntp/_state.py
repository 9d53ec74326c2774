"""A rank's model and optimizer as named boxes, so that ranks at other degrees can be filled from them."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import torch
from torch import nn

from transport._runtime import DTYPE_NAMES, DTYPES, fault_point

from .._errors import LayoutError
from .._layout import Box, Entry, Shard, ShardLayout
from .._membership import Stamp
from ._place import Place
from ._routes import Gradient
from ._units import FusedSplit, Seat, boxes, view

Build = Callable[[Place], tuple[nn.Module, torch.optim.Optimizer]]
_PLAIN = numbers.Real, str, type(None)


class StateTensor(msgspec.Struct, frozen=True, array_like=True):
    """A parameter or a buffer, or with `key` a tensor of its optimizer state."""

    owner: str
    key: str | None
    dtype: str
    shape: tuple[int, ...]
    split: bool
    trained: bool = False
    on_host: bool = False

    @property
    def name(self) -> str:
        return self.owner if self.key is None else f"{self.owner}:{self.key}"


class Contents(msgspec.Struct):
    """All that is the same on every rank."""

    items: list[StateTensor]
    values: dict[str, dict[str, Any]]  # each parameter's optimizer state that is no tensor
    options: list[dict[str, Any]]  # of each parameter group


class TrainingState:
    """One rank's model and optimizer, at one degree."""

    def __init__(self, build: Build, place: Place) -> None:
        self.place, self.seat = place, place._seat
        self.stamp: Stamp | None = None  # while it is exactly the job's state at that stamp
        built: Any = build(place)
        kinds = nn.Module, torch.optim.Optimizer
        if not (isinstance(built, tuple | list) and len(built) == 2 and all(map(isinstance, built, kinds))):
            raise TypeError(f"build must return a model and its optimizer, not {type(built).__name__}")
        self.model: nn.Module = built[0]
        self.optimizer: torch.optim.Optimizer = built[1]
        self.named = {n: t for n, t in self.model.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
        # A tied tensor has its first name and place: its gradient comes last, so its bucket must too.
        first = {id(t): name for name, t in reversed(self.named.items())}
        self.distinct = {name: t for name, t in self.named.items() if first[id(t)] == name}
        for name, tensor in self.distinct.items():
            place._full_shape(name, tensor)
            if tensor.device != place.device:
                raise LayoutError(f"{name!r} is on {tensor.device}: build it on place.device, {place.device}")
        known = set(map(id, self.distinct.values()))
        if any(id(p) not in known for group in self.optimizer.param_groups for p in group["params"]):
            raise LayoutError(
                "the optimizer has parameters that are not the model's, which would not be kept"
            )
        self._buffers = [
            (module, name, tensor)
            for module in self.model.modules()
            for name, tensor in module.named_buffers(recurse=False)
            if id(tensor) in known
        ]
        self._next_buffers: list[torch.Tensor] = []

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """What a forward pass does to the buffers is set aside until the step is applied."""
        self.model.zero_grad()
        before = self._copy_buffers()
        try:
            yield
            self._next_buffers = self._copy_buffers()
        finally:
            self._set_buffers(before)

    def apply(self, stamp: Stamp | None) -> None:
        self.stamp = None
        self._set_buffers(self._next_buffers)
        self._next_buffers = []
        self.optimizer.step()
        self.model.zero_grad()
        self.settle()
        self.stamp = stamp

    def settle(self) -> None:
        """State is read and written on other streams than the caller's."""
        if self.place.device.type == "cuda":
            torch.cuda.current_stream(self.place.device).synchronize()

    def _copy_buffers(self) -> list[torch.Tensor]:
        return [getattr(module, name).detach().clone() for module, name, _ in self._buffers]

    def _set_buffers(self, values: list[torch.Tensor]) -> None:
        for (module, name, tensor), value in zip(self._buffers, values, strict=True):
            tensor.detach().copy_(value)
            setattr(module, name, tensor)  # the module may have put a new one in its place

    def nothing(self) -> dict[str, list[Shard]]:
        """An empty shard, for a rank that has no part in a version and must publish it all the same."""
        name, tensor = max(self.distinct.items(), key=lambda item: item[1].ndim > 0)
        empty = tensor.detach()[:0] if tensor.ndim else tensor.detach()
        return {name: [Shard(empty, self.place._full_shape(name, tensor), (0,) * tensor.ndim)]}

    def cut(self, item: StateTensor) -> FusedSplit | None:
        return self.place._cut(item.owner) if item.split else None

    def gradients(self) -> list[Gradient]:
        return [
            Gradient(item.owner, item.shape, item.dtype, DTYPES[item.dtype].itemsize, self.cut(item))
            for item in self.contents().items
            if item.trained
        ]

    def contents(self) -> Contents:
        contents = Contents([], {}, [_plain(group) for group in self.optimizer.param_groups])
        for name, tensor in self.distinct.items():
            shape, split = self.place._full_shape(name, tensor), self.place._cut(name) is not None
            contents.items.append(
                StateTensor(name, None, DTYPE_NAMES[tensor.dtype], shape, split, tensor.requires_grad)
            )
            state = self.optimizer.state.get(tensor, {})
            contents.values[name] = _plain(state)
            for key in sorted(state.keys() - contents.values[name].keys()):
                value = state[key]
                if not torch.is_tensor(value) or (split and value.ndim and value.shape != tensor.shape):
                    raise LayoutError(
                        f"the optimizer's {key!r} for {name!r} is neither a number nor shaped like it, so it "
                        "cannot follow its units to another rank: use an element-wise optimizer, such as AdamW"
                    )
                alike = value.shape == tensor.shape
                full = shape if alike else tuple(value.shape)
                contents.items.append(
                    StateTensor(
                        name, key, DTYPE_NAMES[value.dtype], full, split and alike, on_host=value.is_cpu
                    )
                )
        return contents

    def adopt(self, contents: Contents, source: str) -> None:
        """Make room for the optimizer state that the job has, and take its plain values."""
        ours, theirs = ({i for i in c.items if i.key is None} for c in (self.contents(), contents))
        if ours != theirs or len(contents.options) != len(self.optimizer.param_groups):
            odd = min((item.name for item in ours ^ theirs), default="the optimizer's parameter groups")
            raise LayoutError(
                f"this rank's model differs from that of {source} in {odd!r}: every rank must build the same "
                "names, dtypes, full shapes and trainable parameters"
            )
        states = {name: dict(values) for name, values in contents.values.items()}
        for item in contents.items:
            if item.key is not None:
                owner = self.distinct[item.owner]
                value = self.optimizer.state.get(owner, {}).get(item.key)
                shape, dtype = owner.shape if item.split else item.shape, DTYPES[item.dtype]
                if not (torch.is_tensor(value) and value.shape == shape and value.dtype == dtype):
                    value = torch.empty(shape, dtype=dtype, device="cpu" if item.on_host else owner.device)
                states[item.owner][item.key] = value
        self.optimizer.state.clear()
        self.optimizer.state.update({self.distinct[name]: state for name, state in states.items() if state})
        for group, options in zip(self.optimizer.param_groups, contents.options, strict=True):
            for key, value in options.items():
                if torch.is_tensor(group.get(key)):
                    group[key].fill_(value)
                else:
                    group[key] = tuple(value) if isinstance(value, list) else value
        fault_point("state.adopted", self.optimizer)

    def layout(self, contents: Contents, seat: Seat, *, owned: bool = False) -> ShardLayout:
        """What any seat holds, or only what it owns among its replica's ranks."""

        @functools.cache
        def held(shape: tuple[int, ...], cut: FusedSplit | None) -> tuple[Box, ...]:
            return boxes(shape, cut, seat, owned=owned)

        return ShardLayout(
            Entry(i.name, i.dtype, i.shape, held(i.shape, self.cut(i))) for i in contents.items
        )

    def views(self, contents: Contents, wanted: Iterable[tuple[str, Box]]) -> list[torch.Tensor]:
        items, found = {item.name: item for item in contents.items}, []
        for name, box in wanted:
            item = items[name]
            tensor = self.distinct[item.owner]
            tensor = tensor if item.key is None else self.optimizer.state[tensor][item.key]
            found.append(view(tensor, self.cut(item), self.seat, box))
        return found


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """The numbers and words among an optimizer's options or state. A learning rate may be a tensor."""
    found = {
        key: value.item() if key == "lr" and torch.is_tensor(value) else value
        for key, value in values.items()
    }
    return {
        key: tuple(map(_builtin, value)) if isinstance(value, tuple) else _builtin(value)
        for key, value in found.items()
        if all(isinstance(part, _PLAIN) for part in (value if isinstance(value, tuple) else (value,)))
    }


def _builtin(value: Any) -> Any:
    """A schedule may give NumPy's numbers, which cannot be sent."""
    return value.item() if isinstance(value, numbers.Real) and hasattr(value, "item") else value
