"""The way back: items from any number of outboxes to a named inbox, each over a channel of its own."""

from .inbox import Inbox
from .outbox import Outbox
from .protocol import STATUS, inboxes
from .queues import Item
from .traffic import GroupTraffic, InboxStatistics, OutboxStatistics, open_inboxes, open_outboxes

__all__ = [
    "STATUS",
    "GroupTraffic",
    "Inbox",
    "InboxStatistics",
    "Item",
    "Outbox",
    "OutboxStatistics",
    "inboxes",
    "open_inboxes",
    "open_outboxes",
]
