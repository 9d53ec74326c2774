"""One-way tensor channels: the public face of a link.

`sending` and `receiving` are the two ends, which an inbox and an outbox also build on.
"""

from .callers import Awaiting, Blocking, Caller
from .listener import Listener, listen, listening
from .protocol import MAX_DIMS, MAX_MESSAGE_BYTES
from .receiver import Message, Receiver
from .sender import Sender, connect, connected
from .statistics import ChannelStatistics

__all__ = [
    "MAX_DIMS",
    "MAX_MESSAGE_BYTES",
    "Awaiting",
    "Blocking",
    "Caller",
    "ChannelStatistics",
    "Listener",
    "Message",
    "Receiver",
    "Sender",
    "connect",
    "connected",
    "listen",
    "listening",
]
