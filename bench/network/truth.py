"""The full tensors of the present version, end to end in memory that the library never sees.

Trainers copy their shards out of it before a sync, and generators compare theirs with it afterwards.
"""

import math
import os
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import torch
from safetensors.torch import load_file

from resilience._layout.boxes import whole
from rl_bridge._tools.bench.sync.workload import DTYPE, Workload

from . import adamw

_PIECE = 1 << 20  # elements
_MANTISSA = 0x7F

# Turns one version's bits into the next one's, given the number of the step from 0.
Change: TypeAlias = Callable[[torch.Tensor, int], None]


class Truth:
    """Starts as the workload's own values. Other processes open `path`."""

    def __init__(self, workload: Workload) -> None:
        self._descriptor = os.memfd_create("truth")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.bits = mapped(self.path, workload)
        self._workload = workload
        self.reset()

    def __enter__(self) -> "Truth":
        return self

    def __exit__(self, *exception: object) -> None:
        del self.bits
        os.close(self._descriptor)

    def reset(self) -> None:
        parts = self.bits.split([math.prod(entry.shape) for entry in self._workload.entries])
        for part, (_, full) in zip(parts, self._workload.tensors(), strict=True):
            part.view(DTYPE).copy_(full.flatten())


def mapped(path: str, workload: Workload) -> torch.Tensor:
    return torch.from_file(path, shared=True, size=workload.nbytes // DTYPE.itemsize, dtype=torch.int16)


def parts(bits: torch.Tensor, workload: Workload, rank: int) -> Iterator[torch.Tensor]:
    """The rank's box of each full tensor, by plain indexing."""
    fulls = bits.split([math.prod(entry.shape) for entry in workload.entries])
    for entry, full in zip(workload.entries, fulls, strict=True):
        yield full.view(entry.shape)[entry.boxes[rank].slices(whole(entry.shape))]


def everything(bits: torch.Tensor, step: int) -> None:
    """Every element gets another mantissa."""
    random = np.random.default_rng(step)
    flips = torch.from_numpy(random.integers(1, _MANTISSA + 1, 2 * _PIECE, dtype=np.int16))
    for piece in bits.split(_PIECE):
        piece.bitwise_xor_(flips.narrow(0, int(random.integers(_PIECE)), len(piece)))


def one_percent(bits: torch.Tensor, step: int) -> None:
    """Exactly 1% of the elements, chosen at random, get another mantissa."""
    random = np.random.default_rng(step)
    at = random.choice(len(bits), len(bits) // 100, replace=False, shuffle=False)
    bits.numpy()[at] ^= random.integers(1, _MANTISSA + 1, len(at), dtype=np.int16)


class Replay:
    """The steps that `adamw.train` took. `shares` has the share of the elements that each one changed."""

    def __init__(self, workload: Workload) -> None:
        self._path = adamw.cache_file(workload)
        self._steps = load_file(self._path)
        self.shares: list[float] = []

    def __call__(self, bits: torch.Tensor, step: int) -> None:
        at = self._steps[f"{step}.at"]
        bits[at] = self._steps[f"{step}.bits"]
        if not torch.equal(adamw.digest(bits), self._steps[f"{step}.digest"]):
            raise ValueError(f"step {step} does not replay to the weights that it made: delete {self._path}")
        self.shares.append(len(at) / len(bits))
