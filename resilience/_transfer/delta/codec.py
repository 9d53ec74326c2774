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

_OWN_BLOCK = 256  # a plane of so many bytes repays an entropy table of its own
_local = threading.local()  # zstd's contexts are slow to make, and not to be shared


class Damaged(Exception):
    """A delta is malformed, or does not fit its target. Nothing has been written."""


def gather(data: torch.Tensor, positions: NDArray[np.int64], unit: int) -> NDArray[np.uint8]:
    """A row of bytes for each of these elements of a uint8 tensor."""
    if (index := streams.gpu(data.device)) is None:
        values: NDArray[np.uint8] = data.numpy().view(f"u{unit}").take(positions).view(np.uint8)
        return values.reshape(-1, unit)
    with streams.side(index):
        return data.view(-1, unit)[torch.from_numpy(positions).to(data.device)].cpu().numpy()


def encode(positions: NDArray[np.int64], values: NDArray[np.uint8]) -> bytes:
    """Sorted positions of elements, and a row of bytes for each. Empty if there are none."""
    if not len(positions):
        return b""
    gaps = np.empty(len(positions), "<i8")
    gaps[0], gaps[1:] = positions[0], positions[1:] - positions[:-1] - 1
    width, unit = max(1, (int(gaps.max()).bit_length() + 7) // 8), values.shape[1]
    planes = np.empty((width + unit, len(gaps)), np.uint8)
    planes[:width] = gaps.view(np.uint8).reshape(-1, 8).T[:width]
    planes[width:] = values.T
    return bytes([width, unit]) + _compress(planes)


def patch(delta: bytes | bytearray, data: torch.Tensor) -> None:
    """Write the delta's values into a contiguous uint8 tensor."""
    if not len(delta):
        return
    positions, values = _decode(memoryview(delta), len(data))
    unit = values.shape[1]
    if (index := streams.gpu(data.device)) is None:
        data.numpy().view(f"u{unit}")[positions] = values.reshape(-1).view(f"u{unit}")
    else:
        with torch.inference_mode(), streams.side(index):
            where = torch.from_numpy(positions).to(data.device)
            data.view(-1, unit)[where] = torch.from_numpy(values).to(data.device)


def _compress(planes: NDArray[np.uint8]) -> bytes:
    if not hasattr(_local, "compressor"):
        _local.compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    stream, parts = _local.compressor.compressobj(planes.size), []
    for plane in planes:
        parts.append(stream.compress(plane.data))
        if len(plane) >= _OWN_BLOCK:
            parts.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*parts, stream.flush()])


def _decode(delta: memoryview, nbytes: int) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    if len(delta) < 2 or not 1 <= delta[0] <= 8 or delta[1] not in (1, 2, 4, 8) or nbytes % delta[1]:
        raise Damaged(f"the delta's header is not one for {nbytes} bytes")
    width, itemsize, frame, numel = delta[0], delta[1], delta[2:], nbytes // delta[1]
    if not hasattr(_local, "decompressor"):
        _local.decompressor = zstandard.ZstdDecompressor()
    try:
        # The frame's stated size is what gets allocated, so it is checked first.
        count, rest = divmod(zstandard.frame_content_size(frame), width + itemsize)
        if rest or not 0 < count <= numel:
            raise Damaged(f"the delta's size does not fit {numel} elements")
        data = _local.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise Damaged(f"the delta cannot be decompressed: {error}") from None
    planes = np.frombuffer(data, np.uint8).reshape(width + itemsize, count)
    gaps, values = np.zeros((count, 8), np.uint8), np.empty((count, itemsize), np.uint8)
    for column, plane in zip([*gaps.T[:width], *values.T], planes, strict=True):
        column[:] = plane
    steps = gaps.view("<u8").reshape(-1)
    largest = steps.max() if width > 3 else 0  # only wide gaps can make the sum wrap around
    steps[1:] += 1
    positions = np.cumsum(steps)
    if max(largest, positions[-1]) >= numel:
        raise Damaged(f"the delta reaches beyond {numel} elements")
    return positions.view(np.int64), values
