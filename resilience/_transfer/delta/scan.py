"""Which elements have other bits than before."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from transport._runtime.cuda import changes, streams

_WORD = 8
_BLOCK = 1 << 13  # words that are sent whole, or not, together
_DENSE = 0.25  # with more of a block's elements changed, a delta saves too little to pay for its making
_SAMPLES = 256
_NONE = np.empty((0, 2), np.int64)


class Differences(NamedTuple):
    """In bytes, sorted."""

    offsets: NDArray[np.int64]  # of single elements
    dense: NDArray[np.int64]  # (start, stop) of each span in which much has changed

    @classmethod
    def everything(cls, nbytes: int) -> "Differences":
        return cls(_NONE[:, 0], np.array([[0, nbytes]]))


def changed(old: torch.Tensor, new: torch.Tensor, unit: int) -> Differences:
    """Compare two uint8 tensors of whole words, as elements of `unit` bytes: 1, 2, 4 or 8."""
    if (index := streams.gpu(old.device)) is None:
        return _on_host(old.numpy(), new.numpy(), unit)
    if (found := changes.find(old, new, unit, len(old) // unit // 16, index)) is not None:
        return Differences(found * unit, _NONE)
    with streams.side(index):
        differs = (old != new).view(-1, unit).any(dim=1)
        size = _BLOCK * _WORD // unit
        blocks = torch.nn.functional.pad(differs, (0, -len(differs) % size)).view(-1, size)
        dense = blocks.sum(dim=1) > size * _DENSE
        found = (blocks & ~dense[:, None]).view(-1).nonzero().view(-1).cpu().numpy()
        return Differences(found * unit, _spans(dense.cpu().numpy(), len(old)))


def _on_host(old: NDArray[np.uint8], new: NDArray[np.uint8], unit: int) -> Differences:
    before, after = old.view(np.uint64), new.view(np.uint64)
    sample = _sample(len(before))
    if len(before) > 16 * _SAMPLES and np.count_nonzero(before[sample] == after[sample]) < _SAMPLES // 32:
        return Differences.everything(len(old))
    differs, dense = before != after, _NONE
    share = 1 - (1 - _DENSE) ** (_WORD // unit)  # of the words, where that share of the elements differ
    if np.count_nonzero(differs) > share * len(differs) / 8:
        blocks = np.pad(differs, (0, -len(differs) % _BLOCK)).reshape(-1, _BLOCK)
        full = blocks.sum(axis=1, dtype=np.uint16) > share * _BLOCK
        blocks[full] = False
        differs, dense = blocks.reshape(-1), _spans(full, len(old))
    words, shift = np.flatnonzero(differs), (_WORD // unit).bit_length() - 1
    lanes = np.flatnonzero(before[words].view(f"u{unit}") != after[words].view(f"u{unit}"))
    return Differences(words[lanes >> shift] * _WORD + (lanes & ((1 << shift) - 1)) * unit, dense)


def _spans(blocks: NDArray[np.bool_], nbytes: int) -> NDArray[np.int64]:
    edges = np.flatnonzero(np.diff(blocks, prepend=False, append=False))
    return np.minimum(edges * _BLOCK * _WORD, nbytes).reshape(-1, 2)


@functools.lru_cache(maxsize=16)
def _sample(count: int) -> NDArray[np.int64]:
    """At random, since a fixed stride could fall on one column of a matrix."""
    return np.sort(np.random.default_rng(0).integers(count, size=_SAMPLES))
