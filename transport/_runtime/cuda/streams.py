"""CUDA as torch offers it: side streams, events, allocation and page-locking."""

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import cuda

log = logging.getLogger("transport")
_PORTABLE = 1  # cudaHostRegisterPortable: locked for every GPU
_HIGH = -1  # torch deals streams from a pool for each priority, and applications seldom draw on this one
_local = threading.local()


def gpu(device: torch.device) -> int | None:
    """The index of a CUDA device, and None for any other."""
    if device.type != "cuda":
        return None
    return cuda.current_device() if device.index is None else device.index


def uuids() -> list[str]:
    """By index. An index means nothing to another process, which may see other GPUs or another order."""
    return [str(cuda.get_device_properties(index).uuid) for index in range(cuda.device_count())]


def reaches(index: int, other: int) -> bool:
    return index == other or cuda.can_device_access_peer(index, other)


@contextlib.contextmanager
def side(index: int) -> Iterator[cuda.Stream]:
    """Queue work on this thread's side stream, and wait for that stream alone on the way out."""
    streams: dict[int, cuda.Stream] = vars(_local).setdefault("streams", {})
    with cuda.device(index):
        if index not in streams:
            streams[index] = cuda.Stream(index, priority=_HIGH)
        with cuda.stream(streams[index]):
            try:
                yield streams[index]
            finally:
                streams[index].synchronize()


class Mark:
    """The work that the calling thread's current stream has queued so far."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._event = cuda.Event(blocking=True)  # it may be a whole training step away: sleep, do not spin
        self._event.record(cuda.current_stream(index))

    def wait(self) -> None:
        with cuda.device(self._index):
            self._event.synchronize()


def empty(shape: Sequence[int], dtype: torch.dtype, index: int) -> torch.Tensor:
    """Memory that a side stream may write at once.

    torch reuses a freed block while kernels on its stream still use it. So blocks come from a stream that
    runs nothing, and return to it only when the default stream has finished with them.
    """
    with cuda.device(index), cuda.stream(_allocation_stream(index)):
        tensor = torch.empty(shape, dtype=dtype, device=torch.device("cuda", index))
        tensor.record_stream(cuda.default_stream(index))
    return tensor


@functools.cache
def _allocation_stream(index: int) -> cuda.Stream:
    return cuda.Stream(index, priority=_HIGH - 1)


def release_cached_memory(index: int) -> None:
    with cuda.device(index):
        cuda.empty_cache()


def in_use() -> int | None:
    """A GPU on which this process has a context already."""
    if not cuda.is_initialized():
        return None
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return next(filter(has_context, range(cuda.device_count())), None)


def pin(tensor: torch.Tensor, owner: object, index: int) -> None:
    """Page-lock whole pages of host memory in place, for as long as `owner` lives."""

    def lock() -> None:
        cuda.set_device(index)
        if code := int(cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _PORTABLE)):
            log.warning("cannot page-lock %d bytes (CUDA error %d): copies are slower", tensor.nbytes, code)
        else:
            on_collection(owner, unlock)

    def unlock() -> None:
        cuda.set_device(index)
        cuda.cudart().cudaHostUnregister(tensor.data_ptr())

    # A refusal stays its thread's last error, which torch would blame on the next kernel.
    _start(lock).join()


def on_collection(owner: object, release: Callable[[], None]) -> None:
    """Releasing CUDA memory waits for the whole GPU, so the thread that drops it must not be the one to."""
    weakref.finalize(owner, _start, release).atexit = False


def _start(job: Callable[[], None]) -> threading.Thread:
    # Not a daemon: the interpreter must not unload CUDA under it.
    thread = threading.Thread(target=job, name="rl-bridge-cuda-memory", daemon=False)
    with contextlib.suppress(RuntimeError):  # the process is ending, which releases everything
        thread.start()
    return thread
