"""A tensor as plain bytes."""

import contextlib
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from transport._runtime import bits, flat_range, is_lazy
from transport._runtime.cuda import streams

_CHUNK = 4 << 20


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's own memory."""
    if not tensor.is_contiguous() or is_lazy(tensor):
        raise ValueError("a delta needs a contiguous tensor with no pending conjugation or negation")
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def elements(data: NDArray[np.uint8], itemsize: int) -> NDArray[Any]:
    """One item for each element, which numpy moves and compares by its bits."""
    return data.view(f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")


def aside(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Keeps work on a GPU tensor off the caller's stream, and waits for it at the end."""
    index = streams.gpu(tensor.device)
    return contextlib.nullcontext() if index is None else streams.side(index)


def checksum(tensor: torch.Tensor) -> int:
    """xxh3_64 of the row-major bytes."""
    state = xxhash.xxh3_64()
    if tensor.is_cpu and tensor.is_contiguous() and not is_lazy(tensor):
        state.update(flat_bytes(tensor).numpy().data)
        return state.intdigest()
    count, step = tensor.numel(), _CHUNK // tensor.itemsize
    with aside(tensor):
        for start in range(0, count, step):
            for part in flat_range(tensor.detach(), start, min(start + step, count)):
                dense = bits(part.resolve_conj().resolve_neg()).contiguous()
                state.update(flat_bytes(dense).cpu().numpy().data)
    return state.intdigest()
