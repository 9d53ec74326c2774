"""Sums gradients across replicas of any degrees, bucket by bucket, while the backward pass goes on."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from .._collectives import Collectives, Pending
from .._errors import LayoutError
from . import _routes
from ._groups import ProcessGroups
from ._routes import Gradient, GradientRoute, SliceRun, Traffic
from ._units import Seat

STAGES = "reshard", "all-reduce", "reshard back", "done"


class BucketEvent(NamedTuple):
    """A bucket has begun one of `STAGES`, or, as "gradient", autograd has produced one of its tensors."""

    time: float
    what: str
    bucket: int
    nbytes: int  # that this rank sends


class _Packed:
    """Runs that lie end to end in a flat buffer, rank by rank, and a view of it for each."""

    def __init__(self, route: GradientRoute, by_rank: list[list[SliceRun]], like: torch.Tensor) -> None:
        self.runs = [run for runs in by_rank for run in runs]
        shapes = {run: route.gradients[run.tensor].shape_of(run.length) for run in self.runs}
        self.counts = [sum(math.prod(shapes[run]) for run in runs) for runs in by_rank]
        self.flat = like.new_empty(sum(self.counts))
        parts = self.flat.split([math.prod(shapes[run]) for run in self.runs]) if self.runs else ()
        self.views = [part.view(shapes[run]) for part, run in zip(parts, self.runs, strict=True)]


def _copy(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(destinations, sources)


class _Bucket:
    """Gradients that move together, and their buffers."""

    def __init__(self, route: GradientRoute, parameters: list[torch.Tensor]) -> None:
        self.route, self.parameters = route, parameters
        self.awaited: set[int] = set()
        self.begun = 0  # stages
        self.pending: Pending | None = None
        like, traffic = parameters[0].detach(), route.back or Traffic([], [])
        owned = _Packed(route, [[SliceRun(i, 0, n) for i, n in enumerate(route.owned)]], like)
        self._flat = owned.flat
        self._theirs, self._ours = _Packed(route, traffic.theirs, like), _Packed(route, traffic.ours, like)
        self._kept = self._narrow(owned.views, [run for _, run in route.kept])
        self._adopted = self._narrow(owned.views, self._ours.runs)
        self._partly_kept = sum(view.numel() for view in self._kept) < self._flat.numel()

    def stages(self, groups: ProcessGroups, weight: float) -> Iterator[tuple[Pending | None, int]]:
        """Each yield starts a stage, and gives what must be waited for before the next, and the bytes sent."""
        route, theirs, ours = self.route, self._theirs, self._ours
        gradients = []
        for parameter, gradient in zip(self.parameters, route.gradients, strict=True):
            if parameter.grad is None:  # Another replica may have used it.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad if gradient.cut else parameter.grad[None])
        kept = self._narrow(gradients, [run for run, _ in route.kept])
        lent = self._narrow(gradients, theirs.runs)

        if self._partly_kept:
            self._flat.zero_()
        _copy(self._kept, kept)
        if route.out:
            _copy(theirs.views, lent)
        yield self._move(groups.out, theirs, ours) if route.out else (None, 0)

        if route.out:
            for destination, source in zip(self._adopted, ours.views, strict=True):  # they may overlap
                destination.add_(source)
        if self._flat.numel() and groups.across.world_size > 1:
            yield groups.across._start_all_reduce(self._flat.mul_(weight)), self._flat.nbytes
        else:
            yield None, 0

        _copy(ours.views, self._adopted)
        yield self._move(groups.back, ours, theirs) if route.back else (None, 0)

        _copy(kept + lent, self._kept + theirs.views)
        yield None, 0

    @staticmethod
    def _move(group: Collectives, source: _Packed, into: _Packed) -> tuple[Pending, int]:
        return group._start_all_to_all(into.flat, source.flat, into.counts, source.counts), source.flat.nbytes

    def _narrow(self, tensors: Sequence[torch.Tensor], runs: Sequence[SliceRun]) -> list[torch.Tensor]:
        cuts = [gradient.cut for gradient in self.route.gradients]
        return [tensors[i].narrow(cut.dim if (cut := cuts[i]) else 0, at, length) for i, at, length in runs]


class GradientSync:
    """One epoch's gradient sums. Every group sees its buckets in order, and no hook waits for another rank.

    NCCL also needs all ranks of a replica to launch on their four groups in one order. So a bucket starts
    during the backward pass only where every rank has a part of each of its tensors, and thus the same hooks.
    """

    def __init__(
        self,
        gradients: Sequence[Gradient],
        parameters: Mapping[str, torch.Tensor],
        seat: Seat,
        sync_degree: int,
        groups: ProcessGroups,
        bucket_bytes: int,
    ) -> None:
        self.timeline: list[BucketEvent] = []  # of the last backward pass
        self.groups = groups
        self._trained = [(name, tensor, tensor.requires_grad) for name, tensor in parameters.items()]
        self._buckets = [
            _Bucket(_routes.route(bucket, seat, sync_degree), [parameters[g.name] for g in bucket])
            for bucket in _routes.buckets(gradients, seat.full_degree, bucket_bytes)
        ]
        seats = [seat._replace(rank=rank) for rank in range(seat.degree)]
        uneven = (
            number
            for number, bucket in enumerate(self._buckets)
            if not all(g.cut is None or g.cut.held(other) for g in bucket.route.gradients for other in seats)
        )
        self._overlapped = next(uneven, len(self._buckets))  # the buckets from here on wait for the end
        device = groups.model.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._stages: list[Iterator[tuple[Pending | None, int]]] = []
        self._first = 0  # the buckets before it are done

    def backward(self, loss: torch.Tensor, weight: float, *, overlap: bool) -> None:
        """Leave in each `.grad` the sum over the replicas of `weight` times theirs."""
        for name, tensor, trained in self._trained:
            if tensor.requires_grad != trained:
                raise LayoutError(f"requires_grad of {name!r} has changed: set it in build, and leave it so")
        self.timeline, self._first = [], 0
        self._stages = [bucket.stages(self.groups, weight) for bucket in self._buckets]
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._forget)
            if self._stream:  # Also after a failure, or copies still queued would land in reused memory.
                hooks.callback(torch.cuda.current_stream(self._stream.device).wait_stream, self._stream)
            for number, bucket in enumerate(self._buckets):
                bucket.begun = 0
                bucket.awaited = {i for i, parameter in enumerate(bucket.parameters) if parameter.numel()}
                for index in bucket.awaited:
                    hook = functools.partial(self._produced, number, index, overlap)
                    hooks.callback(bucket.parameters[index].register_post_accumulate_grad_hook(hook).remove)
            loss.backward()
            with self._aside():
                for stage in range(len(STAGES)):
                    for number, bucket in enumerate(self._buckets):
                        if bucket.begun == stage:
                            self._next_stage(number)

    def _produced(self, number: int, index: int, overlap: bool, _: torch.Tensor) -> None:
        bucket = self._buckets[number]
        if bucket.begun:
            raise RuntimeError(
                f"the gradient of {bucket.route.gradients[index].name!r} grew after it was sent, as happens to "
                "a shared parameter under reentrant checkpointing: pass use_reentrant=False, or overlap=False"
            )
        self.timeline.append(BucketEvent(time.monotonic(), "gradient", number, 0))
        bucket.awaited.discard(index)
        if overlap:
            with self._aside():
                self._advance()

    def _advance(self) -> None:
        limit = len(STAGES)
        for number in range(self._first, self._overlapped):
            bucket = self._buckets[number]
            while bucket.begun < limit and not (
                bucket.awaited or (bucket.pending and bucket.pending.would_block())
            ):
                self._next_stage(number)
            if not (limit := bucket.begun):
                return
            self._first += limit == len(STAGES)

    def _next_stage(self, number: int) -> None:
        bucket = self._buckets[number]
        if bucket.pending:
            bucket.pending.wait()
        bucket.pending, nbytes = next(self._stages[number])
        self.timeline.append(BucketEvent(time.monotonic(), STAGES[bucket.begun], number, nbytes))
        bucket.begun += 1

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """On CUDA, all stages are queued at once on a stream that the backward pass does not wait for."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.no_grad(), torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield

    def _forget(self) -> None:
        """What is left of a pass that failed holds its gradients, and its groups' sockets."""
        self._stages = []
        for bucket in self._buckets:
            bucket.pending = None
