"""Checksums of what live weights should hold, in groups of a few MiB, so that each takes one or two calls."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from transport._runtime import Checksum, Copies, is_lazy, typed
from transport._runtime.cuda import streams

from .. import Box
from .wanted import Scratch

_ON_HOST, _ON_GPU = 2 << 20, 64 << 20  # the most bytes in a group of several parts


class Fill(NamedTuple):
    """A part of the weights, and where its values come from."""

    name: str
    box: Box
    destination: torch.Tensor
    source: torch.Tensor


class Group:
    """Parts of the weights, on one device and with one size of element. Its bytes are theirs end to end."""

    def __init__(self, fills: Sequence[Fill]) -> None:
        self.parts = [(fill.name, fill.box) for fill in fills]
        self.tensors = [fill.destination for fill in fills]
        self.device = self.tensors[0].device
        *self.starts, self.nbytes = itertools.accumulate((t.nbytes for t in self.tensors), initial=0)

    def views(self, memory: torch.Tensor) -> list[torch.Tensor]:
        """Where each part lies in the group's bytes."""
        return [typed(memory, at, t.dtype, t.shape) for t, at in zip(self.tensors, self.starts, strict=True)]

    def room(self, scratch: Scratch) -> torch.Tensor:
        return scratch.take(self.nbytes, self.device).tensor[: self.nbytes]

    def checksum(self, memory: torch.Tensor) -> int:
        return Checksum(parallel=streams.gpu(self.device) is not None).update(memory).digest()


class Fingerprinter:
    """Prepared once for some fills. It reads their sources, since the caller may write to the weights."""

    def __init__(self, fills: Iterable[Fill], scratch: Scratch) -> None:
        grouped = list(_grouped(fills))
        self.groups = [Group(some) for some in grouped]
        for group, some in sorted(zip(self.groups, grouped, strict=True), key=lambda pair: -pair[0].nbytes):
            if not _in_place(some):
                group.room(scratch)  # the largest first, so that it need not grow
        self._steps = [
            _prepare(group, some, scratch) for group, some in zip(self.groups, grouped, strict=True)
        ]

    def run(self) -> list[int]:
        prints = []
        for group, (memory, copies) in zip(self.groups, self._steps, strict=True):
            if copies:
                copies.run()
            prints.append(group.checksum(memory))
        return prints


def _prepare(group: Group, fills: list[Fill], scratch: Scratch) -> tuple[torch.Tensor, Copies | None]:
    if _in_place(fills):
        first = fills[0].source.detach()
        return first.as_strided((1,), (1,)).view(torch.uint8).as_strided((group.nbytes,), (1,)), None
    memory = group.room(scratch)
    return memory, Copies(zip(group.views(memory), (fill.source for fill in fills), strict=True))


def _in_place(fills: list[Fill]) -> bool:
    """Whether the sources are the group's bytes already."""
    return all(map(_plain, fills)) and all(map(_follows, fills, fills[1:]))


def _plain(fill: Fill) -> bool:
    _, _, to, of = fill
    return of.dtype == to.dtype and of.device == to.device and of.is_contiguous() and not is_lazy(of)


def _follows(one: Fill, other: Fill) -> bool:
    before, after = one.source, other.source
    return (
        after.data_ptr() == before.data_ptr() + before.nbytes
        and after.untyped_storage().data_ptr() == before.untyped_storage().data_ptr()
    )


def _grouped(fills: Iterable[Fill]) -> Iterator[list[Fill]]:
    kinds: dict[tuple[torch.device, int], list[Fill]] = {}
    for fill in fills:
        kinds.setdefault((fill.destination.device, fill.destination.itemsize), []).append(fill)
    for (device, _), alike in kinds.items():
        most, start, nbytes = _ON_HOST if streams.gpu(device) is None else _ON_GPU, 0, 0
        for index, fill in enumerate(alike):
            if nbytes and nbytes + fill.destination.nbytes > most:
                yield alike[start:index]
                start, nbytes = index, 0
            nbytes += fill.destination.nbytes
        yield alike[start:]
