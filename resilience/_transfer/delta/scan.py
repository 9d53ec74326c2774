"""Which elements have other bits than before."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray

from transport._runtime.cuda import changes, streams

from .memory import elements, flat_bytes

_DENSE = 4  # with more than one element in so many changed, a delta saves too little to pay for its making
_SAMPLES = 256
_WORD = 8


def changed(old: torch.Tensor, new: torch.Tensor) -> NDArray[np.int64] | None:
    """The sorted flat positions at which the bits differ, or None if over a quarter of them do."""
    if (old.dtype, old.shape, old.device) != (new.dtype, new.shape, new.device):
        kinds = [f"{t.dtype} {tuple(t.shape)} on {t.device}" for t in (old, new)]
        raise ValueError(f"cannot compare {kinds[0]} with {kinds[1]}")
    before, after, limit = flat_bytes(old), flat_bytes(new), old.numel() // _DENSE
    if not old.numel():
        return np.empty(0, np.int64)
    if (index := streams.gpu(old.device)) is not None:
        return changes.find(before, after, old.itemsize, limit, index)
    return _on_host(before.numpy(), after.numpy(), old.itemsize, limit)


@functools.lru_cache(maxsize=256)
def _sample(count: int) -> NDArray[np.int64]:
    """At random, since a fixed stride could fall on one column of a matrix."""
    return np.sort(np.random.default_rng(0).integers(count, size=_SAMPLES))


def _on_host(
    old: NDArray[np.uint8], new: NDArray[np.uint8], itemsize: int, limit: int
) -> NDArray[np.int64] | None:
    before, after = elements(old, itemsize), elements(new, itemsize)
    if len(before) > 16 * _SAMPLES:
        sample = _sample(len(before))
        if np.count_nonzero(before[sample] != after[sample]) > 2 * _SAMPLES // _DENSE:
            return None

    body = len(old) - len(old) % _WORD
    old_words, new_words = old[:body].view(np.uint64), new[:body].view(np.uint64)
    differs = old_words != new_words
    if np.count_nonzero(differs) > limit * max(1, itemsize // _WORD):
        return None
    words = np.flatnonzero(differs)
    if itemsize >= _WORD:
        found = words // (itemsize // _WORD)
        found = found[np.diff(found, prepend=-1) > 0]
    else:
        shift = (_WORD // itemsize).bit_length() - 1
        lanes = np.flatnonzero(old_words[words].view(before.dtype) != new_words[words].view(before.dtype))
        found = words[lanes >> shift] << shift | lanes & ((1 << shift) - 1)
        if body < len(old):
            tail = body // itemsize
            found = np.concatenate([found, tail + np.flatnonzero(before[tail:] != after[tail:])])
    return found if len(found) <= limit else None
