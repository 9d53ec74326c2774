"""How the ranks of a team agree on versions, without I/O. docs/architecture.md tells the story."""

from .availability import catalog
from .delivery import Delivery, Groups
from .follower import Offer
from .handover import handed_over, must_hand_over
from .messages import Failure, Fault, Order, Outcome, Phase, Status
from .rank import Rank
from .retention import Retention, replaces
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
    "Retention",
    "Status",
    "Tally",
    "catalog",
    "handed_over",
    "must_hand_over",
    "replaces",
]
