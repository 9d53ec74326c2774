"""A link between two processes: its control connection, handshake, TLS, heartbeats and choice of backend."""

from .connection import LEASE, Connection, check_seconds, check_timeout
from .link import Link
from .negotiation import NoBackendWorks, Settings
from .server import Server
from .sockets import job_token, join, parse
from .wire import Service

__all__ = [
    "LEASE",
    "Connection",
    "Link",
    "NoBackendWorks",
    "Server",
    "Service",
    "Settings",
    "check_seconds",
    "check_timeout",
    "job_token",
    "join",
    "parse",
    "registry",
    "sockets",
    "tls",
    "wire",
]
