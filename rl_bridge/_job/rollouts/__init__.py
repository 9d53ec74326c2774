"""The way back: items from any number of outboxes to a named inbox, each over a channel of its own."""

from .collecting import Collecting
from .delivering import Delivering
from .inbox import Inbox
from .outbox import Outbox
from .protocol import STATUS, inboxes
from .queues import Item
from .traffic import GroupTraffic, InboxStatistics, OutboxStatistics

__all__ = [
    "STATUS",
    "Collecting",
    "Delivering",
    "GroupTraffic",
    "Inbox",
    "InboxStatistics",
    "Item",
    "Outbox",
    "OutboxStatistics",
    "inboxes",
]
