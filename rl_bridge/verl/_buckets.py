"""A stream of named tensors as a series of buckets that all have one layout."""

from collections.abc import Iterable, Iterator

import msgspec
import torch

from transport._runtime import DTYPE_NAMES, DTYPES

_INDEX_BYTES = 1 << 18
_ALIGNMENT = 256


class _Slice(msgspec.Struct, array_like=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the tensor's bytes
    at: int  # in the bucket
    length: int


class _Index(msgspec.Struct):
    slices: list[_Slice]
    last: bool


class Bucket:
    """`tensors` is what travels. Both ends reuse it for every part of the stream."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._data = torch.zeros(nbytes - nbytes % _ALIGNMENT, dtype=torch.uint8, device=device)
        self._index = torch.zeros(_INDEX_BYTES, dtype=torch.uint8, device=device)
        self.tensors = {"data": self._data, "index": self._index}
        self.last = False
        self._whole = self._data[:0]  # a tensor that spans several buckets

    def pack(self, stream: Iterable[tuple[str, torch.Tensor]]) -> Iterator[None]:
        """Stops each time that the bucket is full, and once at the end."""
        slices: list[_Slice] = []
        at = indexed = 0
        for name, tensor in stream:
            flat, start = tensor.detach().contiguous().view(-1).view(torch.uint8), 0
            while True:
                if at == len(self._data) or indexed > _INDEX_BYTES // 2:
                    self._seal(_Index(slices, last=False))
                    yield
                    slices, at, indexed = [], 0, 0
                length = min(len(flat) - start, len(self._data) - at)
                self._data[at : at + length] = flat[start : start + length]
                slices.append(_Slice(name, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), start, at, length))
                indexed += len(msgspec.json.encode(slices[-1]))
                at, start = at + length + -length % _ALIGNMENT, start + length
                if start == len(flat):
                    break
        self._seal(_Index(slices, last=True))
        yield

    def unpack(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that end in this bucket. They may be views of it, so use them before the next arrives."""
        index = msgspec.json.decode(self._index.cpu().numpy().tobytes(), type=_Index)
        self.last = index.last
        for part in index.slices:
            dtype, flat = DTYPES[part.dtype], self._data[part.at : part.at + part.length]
            nbytes = torch.Size(part.shape).numel() * dtype.itemsize
            if part.length < nbytes:
                if not part.start:
                    self._whole = self._data.new_empty(nbytes)
                self._whole[part.start : part.start + part.length] = flat
                if part.start + part.length < nbytes:
                    continue
                flat, self._whole = self._whole, self._data[:0]
            yield part.name, flat.view(dtype).view(part.shape)

    def _seal(self, index: _Index) -> None:
        text = bytearray(msgspec.json.encode(index).ljust(_INDEX_BYTES))
        self._index.copy_(torch.frombuffer(text, dtype=torch.uint8))
