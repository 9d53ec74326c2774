"""What one process holds or wants, as plain data.

A large model has many names but few kinds of tensor, and its ranks have the same names. So a layout is a
list of names, which equal lists share, a short list of kinds, and each name's index in that.
"""

import functools
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from transport._channel import MAX_DIMS
from transport._runtime import DTYPES, msgpack

from .._errors import LayoutError
from .boxes import Box, whole
from .notes import NO_NOTES, Notes

_MAX_BYTES = 128 << 20  # of a part of a peer's layout, unpacked: the names of two million tensors
_MAX_NAMES = 1 << 22


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One named tensor: its full shape, and the non-empty boxes of it that are here."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    boxes: tuple[Box, ...]
    narrowed_from: str | None = None
    alias_of: str | None = None  # an earlier name for the very same memory, as with tied embeddings

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize


class Kind(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An entry without its name."""

    dtype: str
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=MAX_DIMS)]
    boxes: tuple[Box, ...]
    narrowed_from: str | None = None
    alias_of: str | None = None

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize


_counted = msgspec.Meta(max_length=_MAX_NAMES)
_parts = msgspec.msgpack.Decoder(tuple[bytes, bytes])
_names: msgspec.msgpack.Decoder[list[str]] = msgspec.msgpack.Decoder(Annotated[list[str], _counted])
_kinds = msgspec.msgpack.Decoder(tuple[bytes, Annotated[list[Kind], _counted], Notes])


class Names:
    """Different names in a fixed order."""

    def __init__(self, names: Iterable[str]) -> None:
        self.positions = {name: position for position, name in enumerate(names)}

    @functools.cached_property
    def packed(self) -> bytes:
        return _pack(list(self.positions))

    @functools.cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(msgspec.msgpack.encode(list(self.positions)))


class Entries(Mapping[str, Entry]):
    """The name at position `p` is of the kind `kinds[index[p]]`. An Entry is made when it is asked for."""

    def __init__(self, names: Names, index: NDArray[Any], kinds: Sequence[Kind]) -> None:
        self.names, self.index, self.kinds = names, index, kinds

    def __getitem__(self, name: str) -> Entry:
        kind = self.kinds[self.index.item(self.names.positions[name])]
        return Entry(name, kind.dtype, kind.shape, kind.boxes, kind.narrowed_from, kind.alias_of)

    def __contains__(self, name: object) -> bool:
        return name in self.names.positions

    def __iter__(self) -> Iterator[str]:
        return iter(self.names.positions)

    def __len__(self) -> int:
        return len(self.index)

    def __or__(self, other: Mapping[str, Entry]) -> dict[str, Entry]:
        return {**self, **other}


class ShardLayout:
    """The tensors that one process holds or wants: their names, dtypes, full shapes and boxes."""

    notes = NO_NOTES

    def __init__(self, entries: Iterable[Entry]) -> None:
        kinds: dict[Kind, int] = {}
        numbers = {
            e.name: kinds.setdefault(Kind(e.dtype, e.shape, e.boxes, e.narrowed_from, e.alias_of), len(kinds))
            for e in entries
        }
        index = np.fromiter(numbers.values(), _index_type(kinds), len(numbers))
        self.entries = Entries(Names(numbers), index, list(kinds))

    @classmethod
    def of(cls, names: Names, index: NDArray[Any], kinds: Sequence[Kind]) -> "ShardLayout":
        """The layout that these entries would give one by one. Kinds may repeat, or go unused."""
        used, firsts = np.unique(index, return_index=True)
        distinct: dict[Kind, int] = {}
        numbers = np.zeros(len(kinds), np.int64)
        for number in used[firsts.argsort()].tolist():
            numbers[number] = distinct.setdefault(kinds[number], len(distinct))
        return cls._over(Entries(names, numbers.astype(_index_type(distinct))[index], list(distinct)))

    @classmethod
    def _over(cls, entries: Entries, notes: Notes = NO_NOTES) -> "ShardLayout":
        layout = cls.__new__(cls)
        layout.entries, layout.notes = entries, notes
        return layout

    def noted(self, notes: Notes) -> "ShardLayout":
        return self if notes == self.notes else self._over(self.entries, notes)

    @classmethod
    def decode(cls, data: bytes) -> "ShardLayout":
        """A peer's layout, checked. With names that have been seen before, it takes no step for each."""
        try:
            packed_names, rest = msgpack.decode(_parts, data)
            names = _shared_names(packed_names)
            numbers, kinds, notes = msgpack.decode(_kinds, _unpack(rest))
            dtype = _index_type(kinds)
            index = _indices.setdefault((numbers, dtype), np.frombuffer(numbers, dtype))
            if len(index) != len(names.positions) or (len(index) and index.max() >= len(kinds)):
                raise ValueError("its names and its kinds of tensor do not match")
        except (zstandard.ZstdError, ValueError, MemoryError) as error:
            raise LayoutError(f"a peer sent a malformed layout: {error}") from None
        entries = Entries(names, index, kinds)
        for number, kind in enumerate(kinds):
            if fault := _fault(kind, entries):
                name = next((n for n, k in zip(entries, index, strict=True) if k == number), "")
                raise LayoutError(fault.format(name=name, kind=kind))
        return cls._over(entries, notes)

    @functools.cached_property
    def encoded(self) -> bytes:
        return msgspec.msgpack.encode((self.entries.names.packed, _pack(self._rest())))

    @functools.cached_property
    def digest(self) -> bytes:
        """Not of `encoded`, which may differ between versions of zstd."""
        return xxhash.xxh3_128_digest(msgspec.msgpack.encode((self.entries.names.digest, self._rest())))

    def _rest(self) -> object:
        return self.entries.index.tobytes(), self.entries.kinds, self.notes

    @functools.cached_property
    def distinct(self) -> dict[str, Entry]:
        """The entries that have memory of their own."""
        return {name: entry for name, entry in self.entries.items() if entry.alias_of is None}

    def names_of(self, name: str) -> tuple[str, ...]:
        """All the names of a distinct entry, its own first."""
        return name, *self._aliases.get(name, ())

    @functools.cached_property
    def _aliases(self) -> dict[str, list[str]]:
        originals = [kind.alias_of for kind in self.entries.kinds]
        aliases: dict[str, list[str]] = {}
        for name, number in zip(self.entries, self.entries.index.tolist(), strict=True):
            if (original := originals[number]) is not None:
                aliases.setdefault(original, []).append(name)
        return aliases

    @functools.cached_property
    def nbytes(self) -> int:
        counts = np.bincount(self.entries.index, minlength=len(self.entries.kinds)).tolist()
        return sum(
            count * box.numel * kind.itemsize
            for count, kind in zip(counts, self.entries.kinds, strict=True)
            if kind.alias_of is None
            for box in kind.boxes
        )


def _fault(kind: Kind, entries: Entries) -> str | None:
    if kind.dtype not in DTYPES or (kind.narrowed_from or kind.dtype) not in DTYPES:
        return "{name!r} has the dtype {kind.dtype}, which this version of torch lacks"
    original = kind if kind.alias_of is None else entries.get(kind.alias_of)
    if (
        original is None
        or original.alias_of is not None
        or (original.dtype, original.shape, original.boxes) != (kind.dtype, kind.shape, kind.boxes)
        or not all(map(whole(kind.shape).contains, kind.boxes))
    ):
        return "a peer sent a malformed layout for {name!r}"
    return None


def _index_type(kinds: Sequence[Kind] | Mapping[Kind, int]) -> str:
    return "u1" if len(kinds) <= 256 else "<u4"


def _pack(value: object) -> bytes:
    return zstandard.compress(msgspec.msgpack.encode(value), 3)


def _unpack(packed: bytes) -> bytes:
    if not 0 <= zstandard.frame_content_size(packed) <= _MAX_BYTES:
        raise ValueError(f"it does not state a size within {_MAX_BYTES} bytes")
    return zstandard.decompress(packed)


# The ranks of a trainer mostly have the same names, of kinds in the same order.
_indices: "weakref.WeakValueDictionary[tuple[bytes, str], NDArray[Any]]" = weakref.WeakValueDictionary()
_seen: "weakref.WeakValueDictionary[bytes, Names]" = weakref.WeakValueDictionary()
_seen_lock = threading.Lock()  # many peers' layouts arrive at once


def _shared_names(packed: bytes) -> Names:
    with _seen_lock:
        if (names := _seen.get(packed)) is None:
            listed = msgpack.decode(_names, _unpack(packed))
            names = Names(listed)
            if len(names.positions) != len(listed):
                raise ValueError("it repeats a name")
            _seen[packed] = names
        return names
