"""Local copies between tensors: exact, batched, and ordered against the caller's CUDA stream."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch

from .cuda import Pair, pieces, pinning, streams
from .faults import fault_point
from .tensors import bits, is_lazy

_COPIED_BITWISE_ON_CPU = {torch.bfloat16, torch.float16, torch.float32}
_COPIED_BITWISE_ON_CPU |= {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


class Copies:
    """Pairs of (destination, source), prepared once and run any number of times. A pair of two dtypes casts.

    Plain copies within a GPU, or between it and a pinned `Buffer`, take one launch in all, whatever their
    strides. Casts are always torch's own.
    """

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self._gpus: set[int] = set()
        self._locked: set[pinning.Pinned] = set()  # a kernel would fault on pages that have been unlocked
        plain: dict[tuple[torch.device, int], list[Pair]] = defaultdict(list)
        self._lazy: list[Pair] = []  # torch takes no list with a pending conjugation or negation to write to
        # torch fuses a list into a few launches only if all of its pairs are alike.
        self._alike: dict[Hashable, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for destination, source in pairs:
            to, of = streams.gpu(destination.device), streams.gpu(source.device)
            if to is None and of is None and destination.dtype in _COPIED_BITWISE_ON_CPU:
                self._add(None, destination, source)  # spares a publisher two views of every tensor
                continue
            exact = destination.dtype == source.dtype and not (is_lazy(destination) or is_lazy(source))
            if exact:
                destination, source = bits(destination), bits(source)
            if to is None and of is None:
                self._add(None, destination, source)
            elif destination.numel():
                self._gpus.update(index for index in (to, of) if index is not None)
                alike = exact and destination.shape == source.shape
                if alike and to is not None and (to == of or self._is_locked(source)):
                    plain[destination.device, to].append((destination, source))
                elif alike and of is not None and self._is_locked(destination):
                    plain[source.device, of].append((destination, source))
                else:
                    self._add_on_gpu(destination, source)
        self._pieces: dict[int, pieces.Pieces] = {}
        for (device, index), group in plain.items():
            one_memcpy = len(group) == 1 and all(tensor.is_contiguous() for tensor in group[0])
            if not one_memcpy and pieces.works(device, index):
                self._pieces[index] = pieces.Pieces(group, device, index)
            else:
                for pair in group:
                    self._add_on_gpu(*pair)

    @classmethod
    def between(cls, destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> "Copies":
        """The same from two lists, for copies that are run once. Plain ones take no Python for each pair."""
        copies, to, of = cls(()), _each("device", destinations), _each("device", sources)
        if not any(streams.gpu(device) is not None for device in {*to, *of}):
            plain = set(_each("dtype", destinations)) <= _COPIED_BITWISE_ON_CPU
            if plain and destinations and not any(map(torch.Tensor.is_neg, destinations)):
                copies._alike[None] = destinations, sources
                return copies
        elif (
            len(set(of)) == 1
            and (index := streams.gpu(of[0])) is not None
            and (to == of or all(map(copies._is_locked, destinations)))
            and all(_each(name, destinations) == _each(name, sources) for name in ("dtype", "shape"))
            and not any(map(torch.Tensor.is_conj, chain(destinations, sources)))
            and not any(map(torch.Tensor.is_neg, chain(destinations, sources)))
            and (pairs := list(compress(zip(destinations, sources, strict=True), _each("nbytes", sources))))
            and pieces.works(of[0], index)
        ):
            copies._gpus, copies._pieces = {index}, {index: pieces.Pieces(pairs, of[0], index)}
            return copies
        return cls(zip(destinations, sources, strict=True))

    def run(self) -> None:
        """Copy, and return when every byte has landed."""
        fault_point("copies.starting")
        # Inference mode may write to parameters and to tensors that were made in it.
        with torch.inference_mode(), contextlib.ExitStack() as stack:
            for index in sorted(self._gpus):
                stream = stack.enter_context(streams.side(index))
                if index in self._pieces:
                    self._pieces[index].launch(stream)
            for kind, (destinations, sources) in self._alike.items():
                # A strided host destination is filled from a temporary, which must have landed by then.
                queued = kind is not None and (destinations[0].is_cuda or destinations[0].is_contiguous())
                torch._foreach_copy_(destinations, sources, non_blocking=queued)
            for destination, source in self._lazy:
                destination.copy_(source)

    def _is_locked(self, tensor: torch.Tensor) -> bool:
        if pinned := pinning.find(tensor):
            self._locked.add(pinned)
        return pinned is not None

    def _add_on_gpu(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        kind = tuple((t.device, t.dtype, t.is_contiguous(), is_lazy(t)) for t in (destination, source))
        self._add(kind, destination, source)

    def _add(self, kind: Hashable, destination: torch.Tensor, source: torch.Tensor) -> None:
        if is_lazy(destination):
            self._lazy.append((destination, source))
            return
        destinations, sources = self._alike.setdefault(kind, ([], []))
        destinations.append(destination)
        sources.append(source)


def _each(attribute: str, tensors: list[torch.Tensor]) -> list[Any]:
    return list(map(attrgetter(attribute), tensors))


class Ready:
    """Made on the caller's thread: marks the work that its CUDA streams have queued for these tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        gpus = map(streams.gpu, set(map(attrgetter("device"), tensors)))
        self._marks = [streams.Mark(index) for index in gpus if index is not None]

    def wait(self) -> None:
        """Block a worker until that work is done."""
        for mark in self._marks:
            mark.wait()
