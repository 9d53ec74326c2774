"""Exact, fault-tolerant weight sync from RL trainers to generators."""

import importlib
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from resilience import Dropped, GroupChanged, LayoutError, RunFinished
    from resilience._layout import Shard

    from . import blocking
    from ._job import (
        Change,
        Changes,
        Coordinator,
        GroupTraffic,
        Inbox,
        InboxStatistics,
        Item,
        Job,
        Member,
        Metrics,
        Outbox,
        OutboxStatistics,
        launched,
    )
    from ._member import OperationStatistics, PeerStatistics, Statistics
    from ._publisher import Publisher, Report, Update
    from ._subscriber import GroupView, Staged, Subscriber
    from ._weights import fp8_destinations

__version__ = "0.2.0"
__all__ = [
    "Change",
    "Changes",
    "Coordinator",
    "Dropped",
    "GroupChanged",
    "GroupTraffic",
    "GroupView",
    "Inbox",
    "InboxStatistics",
    "Item",
    "Job",
    "LayoutError",
    "Member",
    "Metrics",
    "OperationStatistics",
    "Outbox",
    "OutboxStatistics",
    "PeerStatistics",
    "Publisher",
    "Report",
    "RunFinished",
    "Shard",
    "Staged",
    "Statistics",
    "Subscriber",
    "Update",
    "blocking",
    "fp8_destinations",
    "launched",
]

# Loaded on first use, so that the command line starts without importing torch.
_HOMES = {
    "resilience": ("Dropped", "GroupChanged", "LayoutError", "RunFinished"),
    "resilience._layout": ("Shard",),
    "._job": (
        "Change",
        "Changes",
        "Coordinator",
        "GroupTraffic",
        "Inbox",
        "InboxStatistics",
        "Item",
        "Job",
        "Outbox",
        "OutboxStatistics",
        "Member",
        "Metrics",
        "launched",
    ),
    "._member": ("OperationStatistics", "PeerStatistics", "Statistics"),
    "._publisher": ("Publisher", "Report", "Update"),
    "._subscriber": ("GroupView", "Staged", "Subscriber"),
    "._weights": ("fp8_destinations",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "blocking":
            return importlib.import_module(".blocking", __name__)
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(importlib.import_module(module, __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


logging.getLogger(__name__).addHandler(logging.NullHandler())
