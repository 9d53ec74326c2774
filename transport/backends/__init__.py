"""The interface between a link and whatever moves its bytes.

A third-party backend subclasses `Backend` and is found by name in the entry-point group `rl_bridge.backends`.
"""

from ._base import Attendance, Backend, Setup
from ._payload import Chunk, Payload
from ._rdma import active_rdma_ports

__all__ = ["Attendance", "Backend", "Chunk", "Payload", "Setup", "active_rdma_ports"]
