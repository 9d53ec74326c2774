"""Who lists each name, worked out once for all the names that are held alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .layout import Kind, Names, ShardLayout


@dataclass(eq=False, frozen=True)
class HeldBoxes:
    """Names that are held alike share one of these, so it can key whatever follows from it."""

    kinds: dict[str, Kind]  # by holder, in the holders' order


def offers(holders: Mapping[str, ShardLayout], names: Iterable[str]) -> dict[str, HeldBoxes]:
    asked, members = Names(dict.fromkeys(names)), list(holders)
    listed = [layout.entries for layout in holders.values()]
    # A row for each name and a column for each holder: the number of its kind there plus one, or 0.
    dtype = np.min_scalar_type(max((len(entries.kinds) for entries in listed), default=0))
    columns = np.zeros((len(listed), len(asked.positions)), dtype)
    matches: dict[Names, NDArray[np.int64]] = {}
    for column, entries in zip(columns, listed, strict=True):
        if entries.names not in matches:
            matches[entries.names] = _match(asked.positions, entries.names.positions)
        ours, theirs = matches[entries.names]
        column[ours] = entries.index[theirs].astype(dtype) + 1

    alike: dict[bytes, HeldBoxes] = {}
    found = {}
    for name, row in zip(asked.positions, np.ascontiguousarray(columns.T), strict=True):
        if (offer := alike.get(key := row.tobytes())) is None:
            kinds = {members[at]: listed[at].kinds[row.item(at) - 1] for at in row.nonzero()[0].tolist()}
            offer = alike[key] = HeldBoxes(kinds)
        found[name] = offer
    return found


def _match(ours: dict[str, int], theirs: dict[str, int]) -> NDArray[np.int64]:
    """Two rows: the positions of the common names in each."""
    common = ours.keys() & theirs.keys()
    return np.stack([np.fromiter(map(side.get, common), np.int64, len(common)) for side in (ours, theirs)])
