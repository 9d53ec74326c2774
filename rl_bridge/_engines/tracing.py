"""Runs an engine's `load_weights` on tensors without data, to see what it takes from each and where that goes.

Nothing is written, so it can run between two decode steps.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from resilience import LayoutError
from resilience._layout import Box, whole
from transport._runtime import DTYPES

from .engine import Model
from .geometry import locate, span
from .messages import Listed

aten = torch.ops.aten
# What a loader is told when it asks for values. It gets the whole tensor later, and asks again.
_ANSWERS = {aten._local_scalar_dense.default: 0, aten.equal.default: True, aten.allclose.default: True}


class TensorForm(NamedTuple):
    """A tensor's shape, strides and dtype."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorForm":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class ParameterRegion(NamedTuple):
    """A view of a parameter."""

    parameter: str
    offset: int  # from the parameter's first element
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass
class LoaderTrace:
    """What one run of a loader did. Parameters go by the engine's names, and tensors by the checkpoint's."""

    forms: dict[str, TensorForm] = field(default_factory=dict)
    """Of the parameters and buffers, as the loader sees them."""
    required: list[str] = field(default_factory=list)
    """The parameters that a checkpoint fills."""
    padded: dict[str, int] = field(default_factory=dict)
    """Those of them that the engine zeroes before a reload, and how many elements a checkpoint has at least."""
    copies: dict[str, list[tuple[Box, ParameterRegion]]] = field(default_factory=lambda: defaultdict(list))
    """Boxes of each tensor that are copied as they are."""
    reads: dict[str, list[Box]] = field(default_factory=lambda: defaultdict(list))
    """Boxes of each tensor that are used in any other way."""
    fills: list[tuple[ParameterRegion, float]] = field(default_factory=list)
    """Constants, such as the zeros in a padded vocabulary."""
    computed: Counter[str] = field(default_factory=Counter)
    """How many elements of each parameter are written in any other way."""
    read_back: set[str] = field(default_factory=set)
    """Parameters from which the loader derives something."""
    untraced: set[str] = field(default_factory=set)
    """Tensors at which the loader stopped for want of data."""


def trace(model: Model, tensors: Sequence[Listed]) -> LoaderTrace:
    """Raises a LayoutError if the loader refuses a name or a shape."""
    with _restoring(model.module), torch.inference_mode(False), torch.no_grad(), model.tracing():
        tracer = _Tracer(model.module)
        found = tracer.trace
        if not tracer.run(tensors):
            for tensor in tensors:  # one by one, so that each stop costs only one tensor its plan
                if tensor.name not in found.copies and tensor.name not in found.reads:
                    tracer.run([tensor])
        found.forms = {name: TensorForm.of(tensor) for name, tensor in loadable(model.module).items()}
        for name, parameter in model.module.named_parameters():
            layer = model.module.get_submodule(name.rpartition(".")[0])
            # A quantised layer adds parameters of its own after loading, and those have no loader.
            if hasattr(parameter, "weight_loader") or getattr(layer, "quant_method", None) is None:
                found.required.append(name)
            if getattr(parameter, "fill_on_reload", False):
                found.padded[name] = getattr(parameter, "weight_loader_numel", 0)
    return found


def loadable(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


@contextlib.contextmanager
def _restoring(root: torch.nn.Module) -> Iterator[None]:
    """A loader may set attributes, replace parameters, or swap their data."""
    tensors = list(loadable(root).values())
    tables = [vars(tensor) for tensor in tensors]
    for module in root.modules():
        tables += vars(module), module._parameters, module._buffers
    copies, data = [dict(table) for table in tables], [tensor.data for tensor in tensors]
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)
        for tensor, old in zip(tensors, data, strict=True):
            if tensor.data_ptr() != old.data_ptr() or TensorForm.of(tensor) != TensorForm.of(old):
                tensor.data = old


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class _Tracer(TorchDispatchMode):
    """Sees every operator that the loader calls, and knows a tensor by its storage, which its views share."""

    def __init__(self, module: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self._module = LoaderTrace(), module
        self._sources: dict[StorageWeakRef, Listed] = {}
        self._temporaries: set[StorageWeakRef] = set()
        self._parameters: dict[StorageWeakRef, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for name, tensor in loadable(module).items():
            self._parameters[_storage(tensor)].append((name, tensor.data))
        self._given: Listed | None = None  # the last one that the loader took
        self._guessed = False  # whether it has been given a made-up value since then

    def run(self, tensors: Sequence[Listed]) -> bool:
        """Whether the loader came to its end."""
        blanks = [torch.empty(t.shape, dtype=DTYPES[t.dtype], device="meta") for t in tensors]
        self._sources.update(zip(map(_storage, blanks), tensors, strict=True))

        def weights() -> Iterator[tuple[str, torch.Tensor]]:
            for self._given, blank in zip(tensors, blanks, strict=True):
                self._guessed = False
                yield self._given.name, blank

        try:
            with self:
                self._module.load_weights(weights())
        except Exception as error:
            # These two are what torch raises for a tensor without data.
            if not (self._given and (self._guessed or isinstance(error, RuntimeError | TypeError))):
                at = f" at {self._given.name!r}, of shape {self._given.shape}" if self._given else ""
                raise LayoutError(
                    f"the engine's loader stops{at}: {type(error).__name__}: {str(error)[:300]}; "
                    "if its model has no such tensor, name it in skip="
                ) from error
            self.trace.untraced.add(self._given.name)
            self.trace.reads[self._given.name].append(whole(self._given.shape))
            return False
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:  # a view needs no data, so the shape is wrong
                raise ValueError(error) from None
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("dtype") in (None, args[0].dtype):
            return aten.alias(args[0])  # to another device
        if func is aten.copy_.default and self._copy(args[0], args[1]):
            return args[0]
        if func in (aten.fill_.Scalar, aten.zero_.default) and (region := self._region(args[0])):
            self.trace.fills.append((region, args[1] if args[1:] else 0))
            return args[0]
        return self._compute(func, args, kwargs)

    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> bool:
        """Note a plain copy from a checkpoint tensor into a parameter, if this is one."""
        if not isinstance(source, torch.Tensor) or not (tensor := self._sources.get(_storage(source))):
            return False
        try:
            source = source.reshape(()) if source.numel() == 1 else source
            source = source.expand(destination.shape)
        except RuntimeError:
            raise ValueError(f"{tuple(source.shape)} does not fit {tuple(destination.shape)}") from None
        if not source.numel():
            return True
        if source.dtype != DTYPES[tensor.dtype] or (region := self._region(destination)) is None:
            return False
        box, order = locate(source, tensor.shape)
        if order is None:
            return False
        stride = tuple(1 if dim is None else region.stride[dim] for dim in order)
        self.trace.copies[tensor.name].append((box, region._replace(shape=box.shape, stride=stride)))
        return True

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        outputs = [
            named.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write
        ]
        written, operands = _tensors(outputs), _tensors(named)
        for operand in operands:
            if (tensor := self._sources.get(_storage(operand))) and operand.numel():
                same = operand.dtype.itemsize == DTYPES[tensor.dtype].itemsize and func not in _ANSWERS
                box = locate(operand, tensor.shape)[0] if same else whole(tensor.shape)
                self.trace.reads[tensor.name].append(box)
            elif owner := self._owner(operand):
                if any(operand is other for other in written):
                    self.trace.computed[owner[0]] += operand.numel()
                else:
                    self.trace.read_back.add(owner[0])
        blank = any(operand.is_meta for operand in operands)
        if written and (blank or not all(_storage(tensor) in self._temporaries for tensor in written)):
            if torch.Tag.inplace_view in func.tags and written[0].is_meta:
                return func(*args, **kwargs)
            returned = outputs[: len(func._schema.returns)]
            return tuple(returned) if returned[1:] else next(iter(returned), None)
        if blank and func in _ANSWERS:
            self._guessed = True
            return _ANSWERS[func]
        if blank:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            kwargs = {
                key: torch.device("meta") if key == "device" else value for key, value in kwargs.items()
            }
        result = func(*args, **kwargs)
        self._temporaries.update(map(_storage, _tensors(result)))
        return result

    def _owner(self, view: torch.Tensor) -> tuple[str, torch.Tensor] | None:
        """Several parameters may lie in one storage."""
        start = view.storage_offset() * view.itemsize
        for name, parameter in self._parameters.get(_storage(view), ()):
            if (
                0
                <= start - parameter.storage_offset() * parameter.itemsize
                < span(parameter) * parameter.itemsize
            ):
                return name, parameter
        return None

    def _region(self, view: torch.Tensor) -> ParameterRegion | None:
        if (owner := self._owner(view)) is None or owner[1].dtype != view.dtype:
            return None
        offset = int(view.storage_offset() - owner[1].storage_offset())
        fits = offset + span(view) <= span(owner[1])
        return ParameterRegion(owner[0], offset, tuple(view.shape), view.stride()) if fits else None


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
