"""One-way tensor channels: the public face of a link.

`sending` and `receiving` are the two ends, which an inbox and an outbox also build on.
"""

from .arrivals import RecvRequest
from .callers import Awaiting, Blocking, Caller, deadline_of
from .forms import Bundle, Form
from .listener import Listener, listen, listening
from .protocol import MAX_DIMS, MAX_MESSAGE_BYTES
from .receiver import Message, Receiver
from .receiving import Receiving
from .sender import Sender, connect, connected
from .sending import Sending, encode_meta
from .statistics import ChannelStatistics

__all__ = [
    "MAX_DIMS",
    "MAX_MESSAGE_BYTES",
    "Awaiting",
    "Blocking",
    "Bundle",
    "Caller",
    "ChannelStatistics",
    "Form",
    "Listener",
    "Message",
    "Receiver",
    "Receiving",
    "RecvRequest",
    "Sender",
    "Sending",
    "connect",
    "connected",
    "deadline_of",
    "encode_meta",
    "listen",
    "listening",
]
