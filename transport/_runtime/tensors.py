"""Dtypes by name, and views that move bits instead of values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils.dlpack

# Quantized dtypes are left out: their scales are not in their bytes.
DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qint", "torch.quint"))
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_tensor(name: object, value: Any) -> torch.Tensor:
    """A plain tensor over the value's own memory."""
    if not isinstance(name, str):
        raise TypeError(f"tensor names must be strings, not {name!r}")
    if type(value) is not torch.Tensor:
        if isinstance(value, torch.Tensor):
            if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise TypeError(
                    f"{name!r} is a {type(value).__name__}; pass a plain tensor, such as to_local()"
                )
        elif hasattr(value, "__dlpack__"):
            value = _from_dlpack(name, value)
        else:
            raise TypeError(f"{name!r} is a {type(value).__name__}, not a tensor or a DLPack array")
    tensor: torch.Tensor = value
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        raise TypeError(f"{name!r} is sparse, nested, quantized or on the meta device; pass a dense tensor")
    if not tensor.data_ptr() and tensor.numel():
        raise ValueError(f"the storage of {name!r} has been freed")
    return tensor


def _from_dlpack(name: str, array: Any) -> torch.Tensor:
    # torch ends the process on a negative stride instead of raising.
    if any(stride < 0 for stride in getattr(array, "strides", None) or ()):
        raise ValueError(f"{name!r} has a negative stride, which torch cannot view; pass a copy")
    try:
        return torch.utils.dlpack.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name!r} cannot be shared through DLPack: {error}") from None


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether two indices may name the same memory, so that it cannot be written exactly."""
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return True
            reach += stride * (size - 1)
    return False


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every device copies without touching NaN payloads."""
    integer = _INTEGERS.get(tensor.element_size())
    return tensor.view(integer) if integer else torch.view_as_real(tensor).view(torch.int64)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether the values differ from the memory by a pending conjugation or negation."""
    return tensor.is_conj() or tensor.is_neg()


def typed(buffer: torch.Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """A contiguous tensor over part of a byte buffer."""
    count = math.prod(shape)
    if not count:
        return buffer.new_empty(tuple(shape), dtype=dtype)
    return buffer[offset : offset + count * dtype.itemsize].view(dtype).view(tuple(shape))


def flat_range(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that hold the elements `start:stop` of the tensor in row-major order, whatever its strides."""
    if stop - start == tensor.numel():
        yield tensor
    elif tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
    else:
        row = tensor.numel() // tensor.shape[0]
        while start < stop:
            index, inside = divmod(start, row)
            if inside or stop - start < row:
                count = min(row - inside, stop - start)
                yield from flat_range(tensor[index], inside, inside + count)
            else:
                count = (stop - start) // row * row
                yield tensor[index : index + count // row]
            start += count
