"""UCX contexts: which links share one, and which network devices it opens."""

import ctypes
import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from .. import _rdma
from .endpoints import ucp

_MEMORY_TYPES, _CUDA = 1 << 2, 1 << 1  # UCP_ATTR_FIELD_MEMORY_TYPES, and the bit of UCS_MEMORY_TYPE_CUDA
_lock = threading.Lock()
_shared: "weakref.WeakValueDictionary[object, Context]" = weakref.WeakValueDictionary()


class Context:
    """The devices that UCX has opened, and the memory that it has registered with them."""

    def __init__(self, ucx: Any, options: dict[str, str]) -> None:
        self.native = ucx.UCXContext(options, (ucx.Feature.TAG, ucx.Feature.STREAM, ucx.Feature.WAKEUP))
        self.info: str = self.native.info
        self.lock = threading.RLock()
        """Held for every call on any of its workers, since ucxx's contexts are not thread-safe."""
        # ucxx's own `cuda_support` is true even where UCX has no CUDA module.
        attributes = (ctypes.c_uint64 * 16)(_MEMORY_TYPES)
        ucp().ucp_context_query(self.native.handle, attributes)
        self.cuda = bool(attributes[3] & _CUDA)


def context_for(ucx: Any, options: dict[str, str], users: Mapping[str, str], device: torch.device) -> Context:
    """On a host with RDMA, links share a context, so that a NIC is opened and a buffer is registered once.

    Elsewhere there is nothing to save, and UCX copies on the calling thread, which a shared lock would
    make a queue of.
    """
    if not _rdma.active_rdma_ports():
        return Context(ucx, options)
    key = os.getpid(), frozenset(options.items()), frozenset(users.items()), device
    with _lock:
        if (context := _shared.get(key)) is None:
            context = _shared[key] = Context(ucx, options)
    return context


def devices_near(gpu: Path, host: str) -> str | None:
    """UCX_NET_DEVICES for a GPU at this place in sysfs, or None if there is nothing to choose between.

    Of the fastest ports, those that share the most PCI bridges with it. The interface of the link's own
    address stays too, for peers that have no RDMA.
    """

    def merit(port: str) -> tuple[float, int]:
        name, _, number = port.partition(":")
        gigabits = float((_rdma.SYSFS / name / "ports" / number / "rate").read_text().split()[0])
        paths = gpu.resolve(strict=True), (_rdma.SYSFS / name / "device").resolve(strict=True)
        return gigabits, len(Path(os.path.commonpath(paths)).parts)

    try:
        merits = {port: merit(port) for port in _rdma.active_rdma_ports()}
    except OSError:  # a container or a software device has no such place
        return None
    nearest = [port for port, value in merits.items() if value == max(merits.values())]
    if len(nearest) == len(merits):
        return None
    interfaces = psutil.net_if_addrs().items()
    return ",".join(nearest + [name for name, found in interfaces if host in [a.address for a in found]])
