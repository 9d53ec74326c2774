"""Positions and new values as bytes.

A delta is two bytes (the size of a gap and of a value), then one zstd frame of byte planes: the lowest
byte of every gap, then the next, and so on, then the same for the values. A gap is the count of unchanged
elements before a changed one. New values, unlike differences, may be applied twice.
"""

import threading

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray

from transport._runtime.cuda import streams

from ... import Box
from .memory import aside, elements, flat_bytes

_OWN_BLOCK = 256  # a plane of so many bytes repays an entropy table of its own
_local = threading.local()  # zstd's contexts are slow to make, and not to be shared


class Damaged(Exception):
    """A delta is malformed, or does not fit its piece. Nothing has been written."""


def encode(positions: NDArray[np.int64], tile: torch.Tensor, tile_box: Box, piece_box: Box) -> bytes:
    """The new values at those of the tile's sorted `positions` that lie in the piece. Empty if none does."""
    if tile.numel() != tile_box.numel or not tile_box.contains(piece_box):
        raise ValueError(f"{piece_box} is not part of a tile of {tile.numel()} elements at {tile_box}")
    in_tile, in_piece = _select(positions.astype(np.int64, copy=False), tile_box, piece_box)
    if not len(in_tile):
        return b""
    gaps = np.empty(len(in_piece), "<i8")
    gaps[0], gaps[1:] = in_piece[0], in_piece[1:] - in_piece[:-1] - 1
    width = max(1, (int(gaps.max()).bit_length() + 7) // 8)
    planes = np.empty((width + tile.itemsize, len(gaps)), np.uint8)
    planes[:width] = gaps.view(np.uint8).reshape(-1, 8).T[:width]
    planes[width:] = _gather(tile, in_tile).T
    return bytes([width, tile.itemsize]) + _compress(planes)


def patch(delta: bytes, piece: torch.Tensor) -> None:
    """Write the delta's values into the piece."""
    data, itemsize = flat_bytes(piece), piece.itemsize
    if not len(delta):
        return
    positions, values = _decode(memoryview(delta), piece.numel(), itemsize)
    if streams.gpu(piece.device) is None:
        elements(data.numpy(), itemsize)[positions] = elements(values.reshape(-1), itemsize)
    else:
        with torch.inference_mode(), aside(piece):
            index = torch.from_numpy(positions).to(piece.device)
            data.view(-1, itemsize)[index] = torch.from_numpy(values).to(piece.device)


def _select(
    positions: NDArray[np.int64], tile: Box, piece: Box
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The positions that lie in the piece, as the tile numbers them and as the piece does."""
    if tile == piece:
        return positions, positions
    if not piece.numel:
        return positions[:0], positions[:0]
    starts = [inner - outer for inner, outer in zip(piece.offset, tile.offset, strict=True)]
    first = last = 0
    for start, size, extent in zip(starts, piece.shape, tile.shape, strict=True):
        first, last = first * extent + start, last * extent + start + size - 1
    positions = positions[positions.searchsorted(first) : positions.searchsorted(last, "right")]
    if last - first + 1 == piece.numel:
        return positions, positions - first
    inside, renumbered = np.ones(len(positions), bool), np.zeros_like(positions)
    for index, start, size in zip(np.unravel_index(positions, tile.shape), starts, piece.shape, strict=True):
        inside &= (start <= index) & (index < start + size)
        renumbered = renumbered * size + (index - start)
    return positions[inside], renumbered[inside]


def _gather(tile: torch.Tensor, positions: NDArray[np.int64]) -> NDArray[np.uint8]:
    """A row of bytes for each position."""
    data, itemsize = flat_bytes(tile), tile.itemsize
    if streams.gpu(tile.device) is None:
        return elements(data.numpy(), itemsize)[positions].view(np.uint8).reshape(-1, itemsize)
    with aside(tile):
        return data.view(-1, itemsize)[torch.from_numpy(positions).to(tile.device)].cpu().numpy()


def _compress(planes: NDArray[np.uint8]) -> bytes:
    if not hasattr(_local, "compressor"):
        _local.compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    stream, parts = _local.compressor.compressobj(planes.size), []
    for plane in planes:
        parts.append(stream.compress(plane.data))
        if len(plane) >= _OWN_BLOCK:
            parts.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*parts, stream.flush()])


def _decode(delta: memoryview, numel: int, itemsize: int) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    if len(delta) < 2 or not 1 <= delta[0] <= 8 or delta[1] != itemsize:
        raise Damaged(f"the delta's header is not one for elements of {itemsize} bytes")
    width, frame = delta[0], delta[2:]
    if not hasattr(_local, "decompressor"):
        _local.decompressor = zstandard.ZstdDecompressor()
    try:
        # The frame's stated size is what gets allocated, so it is checked first.
        count, rest = divmod(zstandard.frame_content_size(frame), width + itemsize)
        if rest or not 0 < count <= numel:
            raise Damaged(f"the delta's size does not fit a piece of {numel} elements")
        data = _local.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise Damaged(f"the delta cannot be decompressed: {error}") from None
    planes = np.frombuffer(data, np.uint8).reshape(width + itemsize, count)
    gaps, values = np.zeros((count, 8), np.uint8), np.empty((count, itemsize), np.uint8)
    for column, plane in zip([*gaps.T[:width], *values.T], planes, strict=True):
        column[:] = plane
    steps = gaps.view("<u8").reshape(-1)
    positions = np.cumsum(steps + 1) - 1
    if max(steps.max(), positions.max()) >= numel:
        raise Damaged(f"the delta reaches beyond a piece of {numel} elements")
    return positions.view(np.int64), values
