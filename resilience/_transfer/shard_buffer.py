"""A layout together with the memory that holds it."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import torch

from transport._runtime import DTYPE_NAMES, DTYPES, Buffer, typed

from .. import LayoutError
from .._layout import Entry, Piece, Shard, ShardLayout, overlap

Shards = Mapping[str, list[Shard]]
Narrowing = Callable[[str, torch.dtype], torch.dtype]
_PAGE = 4096


@dataclass(eq=False)
class ShardBuffer:
    """The tensors of a layout: a snapshot in one buffer, or the caller's own weights."""

    layout: ShardLayout
    tensors: dict[str, list[torch.Tensor]]  # one for each box of each distinct entry
    buffer: Buffer | None = None

    @classmethod
    def over(cls, layout: ShardLayout, memory: torch.Tensor, buffer: Buffer | None = None) -> "ShardBuffer":
        """A snapshot."""
        offsets = places(layout).offsets
        tensors = {
            name: [
                typed(memory, at, DTYPES[entry.dtype], box.shape)
                for at, box in zip(offsets[name], entry.boxes, strict=True)
            ]
            for name, entry in layout.distinct.items()
        }
        return cls(layout, tensors, buffer)

    @classmethod
    def allocate(cls, layout: ShardLayout, device: torch.device, *, pinned: bool) -> "ShardBuffer":
        buffer = Buffer(places(layout).nbytes, device, shared=True, pinned=pinned)
        return cls.over(layout, buffer.tensor, buffer)

    def view(self, piece: Piece) -> torch.Tensor:
        entry = self.layout.entries[piece.name]
        held, tensor = entry.boxes[piece.shard], self.tensors[entry.alias_of or entry.name][piece.shard]
        if not held.contains(piece.box):
            raise IndexError(f"{piece.box} of {piece.name!r} is not held here")
        return tensor if held == piece.box else tensor[piece.box.slices(held)]

    @functools.cached_property
    def one_for_each_device(self) -> list[torch.Tensor]:
        return list(dict(zip(map(attrgetter("device"), self.flat()), self.flat(), strict=True)).values())

    def flat(self) -> Iterable[torch.Tensor]:
        return itertools.chain.from_iterable(self.tensors.values())


class Places(NamedTuple):
    """Where each box lies in a snapshot. It follows from the layout, so a reader that maps one needs no more."""

    offsets: dict[str, list[int]]  # for each box of each distinct entry
    nbytes: int


_known: weakref.WeakKeyDictionary[ShardLayout, Places] = weakref.WeakKeyDictionary()


def places(layout: ShardLayout) -> Places:
    if layout not in _known:
        offsets: dict[str, list[int]] = {name: [] for name in layout.distinct}
        end = 0
        for name, entry in layout.distinct.items():
            for box in entry.boxes:
                nbytes = box.numel * entry.itemsize
                # A copy is several times slower when its ends lie at nearly the same offset in their pages.
                # torch's large tensors start just after a page boundary, so these start in mid-page.
                end += (_PAGE // 2 - end) % _PAGE if nbytes >= 16 * _PAGE else -end % 64
                offsets[name].append(end)
                end += nbytes
        _known[layout] = Places(offsets, end + -end % 8)  # deltas compare whole words
    return _known[layout]


class Describer:
    """Turns shards into a `ShardBuffer`, and knows an unchanged layout again cheaply, since every sync needs one."""

    def __init__(self, narrowing: Narrowing | None = None) -> None:
        self._narrowing = narrowing
        self._signature: list[object] = []
        self._layout = ShardLayout(())

    def describe(self, shards: Shards) -> ShardBuffer:
        # Flat, and without a container for each tensor: those would set off the garbage collector.
        signature: list[object] = []
        tensors: dict[str, list[torch.Tensor]] = {}
        aliases: dict[str, str] = {}
        dtypes: dict[str, torch.dtype] = {}
        first_at: dict[int, str] = {}
        for name, parts in shards.items():
            own = parts[0].tensor.dtype
            dtypes[name] = dtype = self._narrowing(name, own) if self._narrowing else own
            filled = [shard.tensor for shard in parts if shard.tensor.numel()]
            original = first_at.setdefault(filled[0].data_ptr(), name) if filled else name
            if (
                original is not name
                and dtypes[original] == dtype
                and _identity(shards[original]) == _identity(parts)
            ):
                aliases[name] = original
            else:
                tensors[name] = filled
            signature += (name, own, dtype, aliases.get(name), *parts[0].global_shape)
            for shard in parts:
                signature += (None, *shard.offset, *shard.tensor.shape)
        if signature != self._signature:
            self._layout = ShardLayout(
                _entry(name, parts, dtypes[name], aliases.get(name)) for name, parts in shards.items()
            )
            self._signature = signature
        return ShardBuffer(self._layout, tensors)


def _identity(parts: list[Shard]) -> list[object]:
    return footprint({"": parts})


def footprint(shards: Shards) -> list[object]:
    """Equal for shards of the same names and boxes that lie in the same memory."""
    found: list[object] = []
    for name, parts in shards.items():
        for shard in parts:
            t = shard.tensor
            found += (name, t.data_ptr(), t.dtype, t.device, t.is_conj(), t.is_neg(), *t.shape, *t.stride())
            found += (*shard.offset, *shard.global_shape)
    return found


def _entry(name: str, parts: list[Shard], dtype: torch.dtype, alias_of: str | None) -> Entry:
    own = parts[0].tensor.dtype
    boxes = tuple(shard.box for shard in parts if shard.tensor.numel())
    return Entry(
        name,
        DTYPE_NAMES[dtype],
        parts[0].global_shape,
        boxes,
        None if own == dtype else DTYPE_NAMES[own],
        alias_of,
    )


def check_no_overlap(layout: ShardLayout) -> None:
    """For a publisher: two of its own shards could give one element two values."""
    for name, entry in layout.distinct.items():
        if overlap(entry.boxes):
            raise LayoutError(
                f"this rank's shards of {name!r} overlap: {', '.join(map(str, entry.boxes[:8]))}; check their offsets"
            )
