"""CUDA as torch offers it: side streams, events and allocation."""

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import cuda

from . import driver

_local = threading.local()
# By GPU. They are never destroyed, since torch's allocator keeps blocks for each stream that it has seen.
_idle: defaultdict[int, list[cuda.Stream]] = defaultdict(list)


def gpu(device: torch.device) -> int | None:
    """The index of a CUDA device, and None for any other."""
    if device.type != "cuda":
        return None
    return cuda.current_device() if device.index is None else device.index


def uuids() -> list[str]:
    """By index. An index means nothing to another process, which may see other GPUs or another order."""
    return [str(cuda.get_device_properties(index).uuid) for index in range(cuda.device_count())]


def sysfs_path(index: int) -> Path:
    gpu: Any = cuda.get_device_properties(index)
    return Path(
        f"/sys/bus/pci/devices/{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    )


def reaches(index: int, other: int) -> bool:
    return index == other or cuda.can_device_access_peer(index, other)


@contextlib.contextmanager
def on(index: int) -> Iterator[None]:
    """For CUDA calls that need no stream: they go to this GPU, and disturb no graph capture."""
    with driver.on(index) if driver.available() else contextlib.nullcontext(), cuda.device(index):
        yield


@contextlib.contextmanager
def side(index: int) -> Iterator[cuda.Stream]:
    """Queue work on a stream that only this thread uses, and wait for that stream alone on the way out."""
    held: dict[int, cuda.Stream] = vars(_local).setdefault("streams", {})
    outermost = index not in held
    if outermost:
        try:
            held[index] = _idle[index].pop()
        except IndexError:
            held[index] = _new_stream(index)
    stream = held[index]
    try:
        with on(index), cuda.stream(stream):
            try:
                yield stream
            finally:
                stream.synchronize()
    finally:
        if outermost:
            _idle[index].append(held.pop(index))


@contextlib.contextmanager
def sides(devices: Iterable[torch.device]) -> Iterator[None]:
    """`side` for each GPU among these devices."""
    with contextlib.ExitStack() as stack:
        for index in sorted({index for index in map(gpu, set(devices)) if index is not None}):
            stack.enter_context(side(index))
        yield


def _new_stream(index: int) -> cuda.Stream:
    with on(index):
        if driver.available():
            return cuda.ExternalStream(driver.new_stream(index), index)
        return cuda.Stream(index, priority=driver.PRIORITY)


class Mark:
    """The work that the calling thread's current stream has queued so far."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._event = cuda.Event(blocking=True)  # it may be a whole training step away: sleep, do not spin
        self._event.record(cuda.current_stream(index))

    def wait(self) -> None:
        with on(self._index):
            self._event.synchronize()


def empty(shape: Sequence[int], dtype: torch.dtype, index: int) -> torch.Tensor:
    """Memory that a side stream may write at once, and that the application may then be given.

    Its block is reused only when the default stream has finished with it.
    """
    tensor = scratch(shape, dtype, index)
    tensor.record_stream(cuda.default_stream(index))
    return tensor


def scratch(shape: Sequence[int], dtype: torch.dtype, index: int) -> torch.Tensor:
    """Memory that a side stream may write at once. Keep it until all work on it has ended.

    torch reuses a freed block while kernels on its stream still use it, so these come from a stream that
    runs nothing.
    """
    with on(index), cuda.stream(_allocation_stream(index)):
        return torch.empty(shape, dtype=dtype, device=torch.device("cuda", index))


_allocation_stream = functools.cache(_new_stream)


class _Memory:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "version": 2,  # the last that implies no wait on a stream
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def wrap(address: int, nbytes: int, index: int, owner: object) -> torch.Tensor:
    """GPU memory that torch did not allocate, as bytes. Its views keep `owner` alive."""
    with on(index):
        return torch.as_tensor(_Memory(address, nbytes, owner), device=torch.device("cuda", index))


def room(index: int, peak: int = 0) -> int:
    """The bytes that would still be free on a GPU if torch reserved as much again as it ever has, or `peak`."""
    with on(index):
        growth = max(peak, cuda.max_memory_reserved(index)) - cuda.memory_reserved(index)
        return cuda.mem_get_info(index)[0] - growth


def release_cached_memory(index: int) -> None:
    with on(index):
        cuda.empty_cache()


def in_use() -> int | None:
    """A GPU on which this process has a context already."""
    if not cuda.is_initialized():
        return None
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return next(filter(has_context, range(cuda.device_count())), None)


def on_collection(owner: object, release: Callable[[], None]) -> None:
    """Releasing CUDA memory waits for the whole GPU, so the thread that drops it must not be the one to."""
    weakref.finalize(owner, _start, release).atexit = False


def _start(job: Callable[[], None]) -> None:
    # Not a daemon: the interpreter must not unload CUDA under it.
    with contextlib.suppress(RuntimeError):  # the process is ending, which releases everything
        threading.Thread(target=job, name="rl-bridge-cuda-memory", daemon=False).start()
