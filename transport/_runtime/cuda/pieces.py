"""Many strided copies on one GPU in one launch of a CuPy kernel."""

import functools
import logging
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
import torch

from ..errors import BackendUnavailable
from . import driver, streams
from .libraries import load

log = logging.getLogger("transport")
THREADS = 256
TILE = 16 * THREADS  # units for each block
RANK = 4
_WIDEST = 16
Pair = tuple[torch.Tensor, torch.Tensor]


def source() -> str:
    constants = f"#define THREADS {THREADS}\n#define TILE {TILE}\n#define RANK {RANK}\n"
    return constants + resources.files(__package__).joinpath("pieces.cu").read_text()


def describe(destination: torch.Tensor, source: torch.Tensor) -> tuple[int, list[int]] | None:
    """A piece's count of units, and its row after `first_tile`. None if it has too many dimensions."""
    itemsize = destination.itemsize
    dims = [[itemsize, 1, 1]]
    if destination.is_contiguous() and source.is_contiguous():
        dims[0][0] = destination.nbytes
    else:
        for to, of, size in sorted(
            zip(destination.stride(), source.stride(), destination.shape, strict=True)
        ):
            inner, inner_to, inner_of = dims[-1]
            if (to * itemsize, of * itemsize) == (inner * inner_to, inner * inner_of):
                dims[-1][0] *= size
            elif size != 1:
                dims.append([size, to * itemsize, of * itemsize])
    alignment = _WIDEST | dims[0][0] | destination.data_ptr() | source.data_ptr()
    for _, to, of in dims[1:]:
        alignment |= to | of
    width = alignment & -alignment
    dims[0] = [dims[0][0] // width, width, width]
    if dims[0][0] == 1 and len(dims) > 1:
        del dims[0]
    if len(dims) > RANK:
        return None
    units = destination.nbytes // width
    row = [destination.data_ptr(), source.data_ptr(), width, units, len(dims)]
    for dim in dims:
        row += dim
    return units, row + [0] * (3 * (RANK - len(dims)))


class Pieces:
    """Pairs on one GPU, each of one dtype and shape and not empty. Use it within `streams.side`."""

    def __init__(self, pairs: Sequence[Pair], index: int, kernel: Any) -> None:
        self._pairs, self._index, self._kernel = pairs, index, kernel
        self._addresses: list[int] = []

    def launch(self, stream: torch.cuda.Stream) -> None:
        # A storage can be freed and made again under its tensor, as FSDP does.
        addresses = [tensor.data_ptr() for pair in self._pairs for tensor in pair]
        if addresses != self._addresses:
            self._tabulate()
            self._addresses = addresses
        if self._tiles:
            with driver.on(self._index), load("cupy").cuda.Stream.from_external(stream):
                arguments = np.uint64(self._table.data_ptr()), np.int64(len(self._table))
                self._kernel((self._tiles,), (THREADS,), arguments)
        for destination, source in self._rest:
            destination.copy_(source)

    def _tabulate(self) -> None:
        rows, self._tiles = [], 0
        self._rest: list[Pair] = []
        for pair in self._pairs:
            if not all(tensor.untyped_storage().nbytes() for tensor in pair):
                raise ValueError(f"the storage of a tensor of shape {tuple(pair[0].shape)} has been freed")
            if described := describe(*pair):
                rows.append([self._tiles, *described[1]])
                self._tiles += -(-described[0] // TILE)
            else:
                self._rest.append(pair)
        self._table = torch.from_numpy(np.array(rows, np.int64)).to(self._pairs[0][0].device)


@functools.cache
def kernel(device: torch.device, index: int) -> Any | None:
    """The kernel, once it has compiled for this GPU and agreed with torch on a sample. Otherwise None."""
    try:
        compiled = load("cupy").RawKernel(source(), "copy_pieces")
        with streams.side(index) as stream:
            sample = torch.arange(3 * TILE * 24, dtype=torch.int32, device="cpu").view(-1, 24)
            cuts = [(slice(None), slice(0, 8)), (slice(1, None, 2), slice(9, 23, 3))]
            expected = torch.zeros_like(sample)
            given, got = sample.to(device, copy=True), expected.to(device, copy=True)
            trial = Pieces([(got[cut], given[cut]) for cut in cuts], index, compiled)
            trial.launch(stream)
        for cut in cuts:
            expected[cut] = sample[cut]
        with streams.side(index):
            if not torch.equal(got.cpu(), expected):
                raise RuntimeError("it copied a sample wrongly")
    except Exception as error:
        level = logging.INFO if isinstance(error, BackendUnavailable) else logging.WARNING
        log.log(level, "copies on GPU %d go through torch, without the one-launch kernel: %s", index, error)
        return None
    return compiled
