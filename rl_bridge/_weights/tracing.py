"""Finds where a function puts each element of its tensors, by running it on tensors that have no values.

An element's origin is a vector: the number of its source tensor, then its index there. Splitting, joining,
transposing and reshaping all keep that a sum of one term for each dimension, so a traced tensor stores only
those terms, however large it is.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_leaves, tree_map_only

from resilience import Box

from .views import Slice

_MAX_SLICES = 2048  # of one tensor: each is a box, and costs as much to plan as a whole tensor
_CPU = torch.device("cpu")


class _NotAView(Exception):
    pass


class _Run(NamedTuple):
    at: int
    size: int
    term: NDArray[np.int64]  # that of its first index
    axis: tuple[int, int] | None


class _Axis:
    """The term of each index along one dimension. The first is zero."""

    def __init__(self, terms: NDArray[np.int64]) -> None:
        self.terms = terms
        self.part = functools.cache(self._part)  # every layer is cut alike

    def _part(self, indices: range | tuple[int, ...]) -> "_Axis":
        terms = self.terms[np.asarray(indices)]
        return _Axis(terms - terms[0])

    @functools.cached_property
    def runs(self) -> list[_Run]:
        """Stretches of indices that advance evenly along one dimension of one source."""
        steps, runs, at = np.diff(self.terms, axis=0), list[_Run](), 0
        turns = np.append(np.flatnonzero((steps[1:] != steps[:-1]).any(axis=1)) + 1, len(steps))
        while at < len(self.terms) and len(runs) <= _MAX_SLICES:
            moved = np.flatnonzero(steps[at]).tolist() if at < len(steps) else []
            if len(moved) == 1 and moved[0] and (step := int(steps[at, moved[0]])) > 0:
                size = int(turns[turns.searchsorted(at, "right")]) - at + 1
                runs.append(_Run(at, size, self.terms[at], (moved[0] - 1, step)))
            else:
                runs.append(_Run(at, 1, self.terms[at], None))
            at += runs[-1].size
        return runs


class _Traced(torch.Tensor):
    sources: frozenset[int]
    origin: NDArray[np.int64]  # of the first element
    axes: Sequence[_Axis] | None  # None once an operation has made values, or an order that is no such sum

    @staticmethod
    def __new__(cls, shape: Sequence[int], sources: frozenset[int], origin: Any, axes: Any) -> "_Traced":
        made = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=torch.float32, device=_CPU)
        made.sources, made.origin, made.axes = sources, origin, axes
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.cat.default:
            args = ([x for x in args[0] if x.numel()] or args[0], *args[1:])  # such as padding of no rows
        inputs = args[0] if isinstance(args[0], list) else args[:1]
        rule = _RULES.get(func.overloadpacket.__name__)
        if rule and all(isinstance(x, _Traced) and x.axes is not None and x.numel() for x in inputs):
            try:
                return rule(*args, **kwargs or {})
            except _NotAView:
                pass
        sources = frozenset[int]().union(*(x.sources for x in tree_leaves(args) if isinstance(x, _Traced)))
        args = tree_map_only(torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), args)
        results = func(*args, **kwargs or {})
        return tree_map_only(torch.Tensor, lambda x: _Traced(x.shape, sources, None, None), results)


def _like(x: Any, axes: Sequence[_Axis], shift: Any = 0) -> _Traced:
    return _Traced([len(axis.terms) for axis in axes], x.sources, x.origin + shift, axes)


def _take(x: Any, dim: int, indices: range | tuple[int, ...]) -> _Traced:
    if not indices:
        raise _NotAView
    axes, cut = list(x.axes), x.axes[dim]
    axes[dim] = cut.part(indices if len(indices) > 1 else range(1))
    return _like(x, axes, cut.terms[indices[0]])


def _slice(x: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> _Traced:
    return _take(x, dim, range(x.shape[dim])[start:end:step])


def _split(x: Any, sizes: int | Sequence[int], dim: int = 0) -> list[_Traced]:
    edges = (
        range(sizes, x.shape[dim] + sizes, sizes) if isinstance(sizes, int) else itertools.accumulate(sizes)
    )
    return [_slice(x, dim, *span) for span in itertools.pairwise([0, *edges])]


def _select(x: Any, dim: int, index: int) -> _Traced:
    return _like(x, [a for d, a in enumerate(x.axes) if d != dim % x.ndim], x.axes[dim].terms[index])


def _index(x: Any, indices: Sequence[torch.Tensor | None]) -> _Traced:
    *before, chosen = indices
    if (
        chosen is None
        or chosen.ndim != 1
        or chosen.dtype != torch.int64
        or any(i is not None for i in before)
    ):
        raise _NotAView
    return _take(x, len(before), tuple(chosen.tolist()))


def _transpose(x: Any, first: int, second: int) -> _Traced:
    axes = list(x.axes)
    axes[first], axes[second] = axes[second], axes[first]
    return _like(x, axes)


def _squeeze(x: Any, dim: int | None = None) -> _Traced:
    squeezed = _like(x, x.axes)
    for index in reversed(range(x.ndim)) if dim is None else [dim]:
        if x.shape[index] == 1:
            squeezed = _select(squeezed, index, 0)
    return squeezed


def _unsqueeze(x: Any, dim: int) -> _Traced:
    dim %= x.ndim + 1
    return _like(x, [*x.axes[:dim], _Axis(np.zeros_like(x.origin)[None]), *x.axes[dim:]])


def _view(x: Any, shape: Sequence[int]) -> _Traced:
    """Joins only as many old dimensions at a time as the new ones need."""
    sizes = [x.numel() // -math.prod(shape) if size < 0 else size for size in shape]
    old, axes, width = list(x.axes), [], len(x.origin)
    joined = np.zeros((1, width), np.int64)
    for size in sizes:
        while len(joined) % size:
            joined = (joined[:, None] + old.pop(0).terms).reshape(-1, width)
        grid = joined.reshape(size, -1, width)
        if not np.array_equal(grid, grid[:, :1] + grid[:1]):
            raise _NotAView
        axes.append(_Axis(grid[:, 0]))
        joined = grid[0]
    return _like(x, axes)


def _cat(tensors: Sequence[Any], dim: int = 0) -> _Traced:
    first = tensors[0]
    axes, dim = list(first.axes), dim % first.ndim
    for x, d in itertools.product(tensors, range(first.ndim)):
        if d != dim and not np.array_equal(x.axes[d].terms, axes[d].terms):
            raise _NotAView
    axes[dim] = _Axis(np.concatenate([x.axes[dim].terms + (x.origin - first.origin) for x in tensors]))
    made = _like(first, axes)
    made.sources = first.sources.union(*(x.sources for x in tensors))
    return made


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach"), lambda x, **_: _like(x, x.axes)),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("view", "_unsafe_view"), _view),
    "cat": _cat,
    "index": _index,
    "permute": lambda x, dims: _like(x, [x.axes[dim] for dim in dims]),
    "select": _select,
    "slice": _slice,
    "squeeze": _squeeze,
    "stack": lambda tensors, dim=0: _cat([_unsqueeze(x, dim) for x in tensors], dim),
    "transpose": _transpose,
    "unbind": lambda x, dim=0: [_select(x, dim, index) for index in range(x.shape[dim])],
    "unsqueeze": _unsqueeze,
}


class Trace(NamedTuple):
    """What became of each source, by its name."""

    renamed: dict[str, str]
    sliced: dict[str, list[Slice]]
    # Those that go into a result which is not a few views: to its name, or if it has other sources, to their own.
    computed: dict[str, str]


def trace(
    function: Callable[[dict[str, Any]], Mapping[str, Any]], shapes: Mapping[str, Sequence[int]]
) -> Trace:
    names, width = list(shapes), 1 + max(map(len, shapes.values()), default=0)
    unit = np.eye(width, dtype=np.int64)
    axis = functools.cache(lambda dim, size: _Axis(np.arange(size)[:, None] * unit[dim + 1]))
    with torch.inference_mode(False), torch.no_grad():  # In inference mode, `reshape` would not reach `view`.
        given = {
            name: _Traced(shape, frozenset([n]), n * unit[0], [axis(*pair) for pair in enumerate(shape)])
            for n, (name, shape) in enumerate(shapes.items())
        }
        results = function(dict(given))
    found, untouched = Trace({}, {}, {}), {id(x): name for name, x in given.items()}
    for name, x in results.items():
        if id(x) in untouched:
            found.renamed[untouched[id(x)]] = name
            continue
        try:
            for number, piece in list(_slices(name, x)):
                source = names[number]
                found.sliced.setdefault(source, []).append(
                    piece._replace(start=piece.start[: len(shapes[source])])
                )
        except _NotAView:
            found.computed.update({names[n]: name if len(x.sources) == 1 else names[n] for n in x.sources})
    return found._replace(sliced={n: s for n, s in found.sliced.items() if n not in found.computed})


def _slices(name: str, x: Any) -> Iterator[tuple[int, Slice]]:
    if x.axes is None or math.prod(len(axis.runs) for axis in x.axes) > _MAX_SLICES:
        raise _NotAView
    for runs in itertools.product(*(axis.runs for axis in x.axes)):
        dims = [run.axis[0] for run in runs if run.axis]
        if len(set(dims)) < len(dims):
            raise _NotAView
        number, *start = sum((run.term for run in runs), x.origin).tolist()
        box = Box(tuple(run.at for run in runs), tuple(run.size for run in runs))
        yield number, Slice(name, tuple(x.shape), box, tuple(start), tuple(run.axis for run in runs))
