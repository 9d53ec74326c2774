"""Many strided copies in one launch, within a GPU or between it and page-locked host memory."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from . import streams
from .kernels import THREADS, Kernel, checked

TILE = 16 * THREADS  # units that a block moves at a time
RANK = 4
KERNEL = Kernel("pieces.cu", "copy_pieces", TILE=TILE, RANK=RANK)
_WIDEST = 16
_HOST_BLOCKS = 32  # these fill a PCIe link, and leave the rest of the GPU to the application
Pair = tuple[torch.Tensor, torch.Tensor]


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
    """Pairs that one GPU can reach, each of one dtype and shape and not empty. Use it within `streams.side`."""

    def __init__(self, pairs: Sequence[Pair], device: torch.device, index: int) -> None:
        self._pairs, self._device, self._index = pairs, device, index
        self._tensors = [tensor for pair in pairs for tensor in pair]
        self._crosses = any(tensor.device != device for tensor in self._tensors)
        self._addresses: list[int] = []

    def launch(self, stream: torch.cuda.Stream) -> None:
        # A storage can be freed and made again under its tensor, as FSDP does.
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if addresses != self._addresses:
            self._tabulate()
            self._addresses = addresses
        if self._tiles:
            blocks = min(self._tiles, _HOST_BLOCKS) if self._crosses else self._tiles
            KERNEL.launch(self._index, stream, blocks, self._table.data_ptr(), len(self._table), self._tiles)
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
        self._table = torch.from_numpy(np.array(rows, np.int64)).to(self._device)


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
