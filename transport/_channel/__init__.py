"""One-way tensor channels: the public face of a link."""

from .listener import Listener, listen
from .protocol import MAX_DIMS
from .receiver import Message, Receiver
from .sender import Sender, connect
from .statistics import ChannelStatistics

__all__ = ["MAX_DIMS", "ChannelStatistics", "Listener", "Message", "Receiver", "Sender", "connect", "listen"]
