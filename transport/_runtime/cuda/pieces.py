"""Many strided copies in one launch, within a GPU or between it and page-locked host memory."""

import functools
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray

from ..tensors import bits
from . import streams
from .kernels import THREADS, Kernel, checked

TILE = 16 * THREADS  # units that a block moves at a time
RANK = 4
KERNEL = Kernel("pieces.cu", "copy_pieces", TILE=TILE, RANK=RANK)
_WIDEST = 16
_COLUMNS, _UNITS = 6 + 3 * RANK, 4  # of `Piece` in the kernel
_HOST_BLOCKS = 32  # these fill a PCIe link, and leave the rest of the GPU to the application
Pair = tuple[torch.Tensor, torch.Tensor]


def _describe(destination: torch.Tensor, source: torch.Tensor) -> list[int] | None:
    """A piece's row, with 0 for its first tile. None if it has too many dimensions."""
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
    row = [0, destination.data_ptr(), source.data_ptr(), width, units, len(dims)]
    for dim in dims:
        row += dim
    return row + [0] * (_COLUMNS - len(row))


def _describe_contiguous(addresses: list[int], sizes: list[int]) -> NDArray[np.int64]:
    """The same rows with no Python for each, since a publisher describes its weights at every version."""
    places, nbytes = np.array(addresses, np.int64).reshape(-1, 2), np.array(sizes, np.int64)
    alignment = _WIDEST | nbytes | places[:, 0] | places[:, 1]
    width = alignment & -alignment
    rows = np.zeros((len(sizes), _COLUMNS), np.int64)
    rows[:, 1:9] = np.c_[places, width, nbytes // width, np.ones_like(width), nbytes // width, width, width]
    return rows


class Pieces:
    """Pairs that one GPU can reach, each of one dtype and shape and not empty. Use it within `streams.side`."""

    def __init__(self, pairs: Sequence[Pair], device: torch.device, index: int) -> None:
        self._pairs, self._device, self._index = pairs, device, index
        self._tensors = list(chain.from_iterable(pairs))
        self._crosses = set(map(attrgetter("device"), self._tensors)) != {device}
        self._addresses: list[int] = []

    def launch(self, stream: torch.cuda.Stream) -> None:
        # A storage can be freed and made again under its tensor, as FSDP does.
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if addresses != self._addresses:
            self._tabulate(addresses)
            self._addresses = addresses
        if self._tiles:
            blocks = min(self._tiles, _HOST_BLOCKS) if self._crosses else self._tiles
            KERNEL.launch(self._index, stream, blocks, self._table.data_ptr(), len(self._table), self._tiles)
        for destination, source in self._rest:
            bits(destination).copy_(bits(source))

    def _tabulate(self, addresses: list[int]) -> None:
        held = list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, self._tensors)))
        if not all(held):
            shape = tuple(self._tensors[held.index(0)].shape)
            raise ValueError(f"the storage of a tensor of shape {shape} has been freed")
        self._rest: list[Pair] = []
        if all(map(torch.Tensor.is_contiguous, self._tensors)):
            rows = _describe_contiguous(addresses, list(map(attrgetter("nbytes"), self._tensors[::2])))
        else:
            described = [_describe(*pair) for pair in self._pairs]
            self._rest = [pair for pair, row in zip(self._pairs, described, strict=True) if row is None]
            rows = np.array(list(filter(None, described)), np.int64).reshape(-1, _COLUMNS)
        tiles = -(-rows[:, _UNITS] // TILE)
        rows[:, 0], self._tiles = tiles.cumsum() - tiles, int(tiles.sum())
        self._table = torch.from_numpy(rows).to(self._device)


@functools.cache
def works(device: torch.device, index: int) -> bool:
    """Whether the kernel compiles for this GPU and agrees with torch on a sample."""

    def trial() -> bool:
        sample = torch.arange(3 * TILE * 24, dtype=torch.int32, device="cpu").view(-1, 24)
        cuts = [(slice(None), slice(0, 8)), (slice(1, None, 2), slice(9, 23, 3))]
        expected = torch.zeros_like(sample)
        with streams.side(index) as stream:
            given, got = sample.to(device, copy=True), expected.to(device, copy=True)
            pieces = Pieces([(got[cut], given[cut]) for cut in cuts], device, index)
            pieces.launch(stream)
            stream.synchronize()
            for cut in cuts:
                expected[cut] = sample[cut]
            return torch.equal(got.cpu(), expected)

    return checked("copies", index, trial)
