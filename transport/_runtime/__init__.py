"""What every link runs on: the I/O thread, workers, memory, copies, CUDA and the flight recorder."""

from .checksums import Checksum
from .copies import Copies, Ready
from .errors import (
    AuthError,
    BackendUnavailable,
    Closed,
    EndOfStream,
    NobodyListens,
    PeerLost,
    ProtocolError,
    TransportError,
)
from .faults import async_fault_point, fault_point, inject
from .io_thread import IoThread, current
from .memory import CPU, Buffer, empty, give_back, host_view, map_fd, memfd, move, offsets
from .ranges import RangeTable
from .tasks import Lock, Signal, Tasks, in_thread, together, unless, within
from .tensors import DTYPE_NAMES, DTYPES, as_tensor, bits, flat_range, is_lazy, repeats_elements, typed
from .waiting import check_cancelled, deadline_of, finished, readable, run_blocking, share_loop

__all__ = [
    "CPU",
    "DTYPES",
    "DTYPE_NAMES",
    "AuthError",
    "BackendUnavailable",
    "Buffer",
    "Checksum",
    "Closed",
    "Copies",
    "EndOfStream",
    "IoThread",
    "Lock",
    "NobodyListens",
    "PeerLost",
    "ProtocolError",
    "RangeTable",
    "Ready",
    "Signal",
    "Tasks",
    "TransportError",
    "as_tensor",
    "async_fault_point",
    "bits",
    "check_cancelled",
    "cuda",
    "current",
    "deadline_of",
    "descriptors",
    "empty",
    "fault_point",
    "finished",
    "flat_range",
    "give_back",
    "host_view",
    "in_thread",
    "inject",
    "is_lazy",
    "map_fd",
    "memfd",
    "move",
    "msgpack",
    "offsets",
    "readable",
    "recorder",
    "recording",
    "repeats_elements",
    "run_blocking",
    "share_loop",
    "together",
    "typed",
    "unless",
    "within",
]
