"""Checksums of flat bytes, taken where the bytes are."""

import contextlib
import functools

import torch
import xxhash

from .cuda import kernels, streams, sums
from .memory import host_view

_WORDS = 1 << 17  # mixed at a time, so that the temporaries stay in the cache
_STEP, _FIRST, _SECOND = (k - (1 << 64) for k in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Checksum:
    """xxh3, which is the fastest on a host, or a `parallel` sum, which a GPU takes without a copy to the host.

    Each kind gives one result on every device, wherever the bytes are cut at multiples of 8.
    """

    def __init__(self, *, parallel: bool) -> None:
        self._state = None if parallel else xxhash.xxh3_64()
        self._sum = self._words = 0

    def update(self, data: torch.Tensor) -> "Checksum":
        """Add a contiguous uint8 tensor."""
        index = streams.gpu(data.device)
        with contextlib.nullcontext() if index is None else streams.side(index):
            if self._state:
                data = data.cpu()
                self._state.update(host_view(data.data_ptr(), data.nbytes))
            else:
                if data.storage_offset() % 8 or data.data_ptr() % 8 or len(data) % 8:
                    data = torch.cat([data, data.new_zeros(-len(data) % 8)])
                words = data.view(torch.int64)
                if index is not None and len(words) and _kernel_works(data.device, index):
                    self._sum += sums.mixed_sum(words, self._words, index)
                else:
                    self._sum += _mixed_sum(words, self._words)
                self._words += len(data) // 8
        return self

    def digest(self) -> int:
        return self._state.intdigest() if self._state else self._sum % (1 << 64)


def _mixed_sum(words: torch.Tensor, first: int) -> int:
    """SplitMix64 of each word and its place. That is one to one, so a change in any one word changes the sum."""
    total = words.new_zeros(())
    for start in range(0, len(words), _WORDS):
        part = words[start : start + _WORDS]
        mixed = torch.arange(first + start + 1, first + start + 1 + len(part), device=words.device)
        mixed.mul_(_STEP).add_(part)
        for shift, factor in (30, _FIRST), (27, _SECOND), (31, 1):
            mixed.bitwise_xor_((mixed >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(factor)
        total += mixed.sum()
    return int(total)


@functools.cache
def _kernel_works(device: torch.device, index: int) -> bool:
    def trial() -> bool:
        sample = torch.arange(100_003, device="cpu") * _STEP
        return sums.mixed_sum(sample.to(device), 5, index) == _mixed_sum(sample, 5) % (1 << 64)

    return kernels.checked("checksums", index, trial)
