"""The interface between a link and whatever moves its bytes.

A third-party backend subclasses `Backend` or `OneSidedBackend`, and is found by name in the entry-point group
`rl_bridge.backends`.
"""

from .._runtime import Buffer
from ._base import Attendance, Backend, Setup
from ._one_sided import OneSidedBackend
from ._payload import Chunk, Payload
from ._pipe import Pipe, SocketPipe
from ._ranges import Ranges
from ._rdma import active_rdma_ports, why_no_rdma

__all__ = [
    "Attendance",
    "Backend",
    "Buffer",
    "Chunk",
    "OneSidedBackend",
    "Payload",
    "Pipe",
    "Ranges",
    "Setup",
    "SocketPipe",
    "active_rdma_ports",
    "why_no_rdma",
]
