"""How the ranks of a team agree on versions, without I/O. docs/architecture.md tells the story."""

from .availability import catalog
from .delivery import Delivery, Groups
from .follower import Offer
from .messages import Failure, Fault, Order, Outcome, Phase, Status
from .rank import Rank
from .trainer import Counter, Published, Tally

__all__ = [
    "Counter",
    "Delivery",
    "Failure",
    "Fault",
    "Groups",
    "Offer",
    "Order",
    "Outcome",
    "Phase",
    "Published",
    "Rank",
    "Status",
    "Tally",
    "catalog",
]
