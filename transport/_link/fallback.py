"""The one warning that a process gives when `auto` leaves an RDMA device unused."""

import ipaddress
import threading
import warnings
from collections.abc import Mapping

from ..backends import Backend, active_rdma_ports
from . import registry
from .connection import Connection

_unsaid = threading.Lock()  # taken for good by the first warning


def warn_if_rdma_is_unused(
    connection: Connection, name: str, backend: Backend, passed_over: Mapping[str, str]
) -> None:
    if backend.rdma or backend.same_host or ipaddress.ip_address(connection.local_host).is_loopback:
        return
    if not (ports := active_rdma_ports()) or not _unsaid.acquire(blocking=False):
        return
    if connection.encrypted:
        remedy = 'TLS is on, and RDMA is not encrypted; pass backend="nixl" to use it all the same'
    else:
        remedy = "; ".join(
            f"{other}: {reason}"
            for other, reason in passed_over.items()
            if not registry.load(other).same_host
        )
    # Not a log record, which nobody would see without setting up logging.
    warnings.warn(
        f"the link with {connection.peer} uses {name}, although this host has RDMA ({', '.join(ports)}). "
        f"{remedy or 'No backend with RDMA is installed at both ends'}. `rl-bridge doctor` can test the link.",
        RuntimeWarning,
        stacklevel=1,
    )
