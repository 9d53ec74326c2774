"""One-way tensor channels between processes."""

import logging

from . import blocking
from ._channel import ChannelStatistics, Listener, Message, Receiver, Sender, connect, listen
from ._runtime import (
    AuthError,
    BackendUnavailable,
    Closed,
    EndOfStream,
    PeerLost,
    ProtocolError,
    TransportError,
)

__all__ = [
    "AuthError",
    "BackendUnavailable",
    "ChannelStatistics",
    "Closed",
    "EndOfStream",
    "Listener",
    "Message",
    "PeerLost",
    "ProtocolError",
    "Receiver",
    "Sender",
    "TransportError",
    "blocking",
    "connect",
    "listen",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
