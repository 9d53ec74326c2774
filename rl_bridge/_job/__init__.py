"""A job as a whole: its coordinator, launching its ranks, watching it, its metrics, and its inboxes."""

from .coordinator import Coordinator
from .hooks import require_hooks
from .job import Change, Changes, Job, Member, RoleName, describe
from .launch import default_url, launched
from .metrics import Metrics
from .observer import Observer, decoded, observing
from .rollouts import GroupTraffic, Inbox, InboxStatistics, Item, Outbox, OutboxStatistics
from .text import plain

__all__ = [
    "Change",
    "Changes",
    "Coordinator",
    "GroupTraffic",
    "Inbox",
    "InboxStatistics",
    "Item",
    "Job",
    "Member",
    "Metrics",
    "Observer",
    "Outbox",
    "OutboxStatistics",
    "RoleName",
    "decoded",
    "default_url",
    "describe",
    "launched",
    "observing",
    "plain",
    "require_hooks",
    "rollouts",
]
