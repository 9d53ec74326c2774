"""One-way tensor channels: the public face of a link.

`sending` and `receiving` are the two ends, which an inbox and an outbox also build on.
"""

from .arrivals import RecvRequest
from .end import ChannelStatistics
from .forms import Bundle, Form
from .listener import Listener, listen
from .protocol import MAX_DIMS, MAX_MESSAGE_BYTES
from .receiver import Message, Receiver
from .receiving import Receiving
from .sender import Sender, connect
from .sending import Sending, encode_meta

__all__ = [
    "MAX_DIMS",
    "MAX_MESSAGE_BYTES",
    "Bundle",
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
    "encode_meta",
    "listen",
]
