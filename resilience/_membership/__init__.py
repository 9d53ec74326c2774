"""Who is in the job: leases, views and the stores that keep them.

`records`, `roster`, `formation` and `transactions` decide. The other modules do the I/O.
"""

from .formation import ranked
from .meeting import MeetingStore, sweep
from .member import DIED, Membership, new_id
from .records import (
    DUPLICATE,
    LEFT,
    MEETING,
    MEMBER,
    TRAINER,
    TRAINING,
    VIEW,
    Head,
    Holding,
    Member,
    Progress,
    Setback,
    Stamp,
    Standing,
    View,
    is_group,
    team_name,
)
from .roster import SILENT, Roster
from .session import Session
from .team import Team
from .witness import Witness

__all__ = [
    "DIED",
    "DUPLICATE",
    "LEFT",
    "MEETING",
    "MEMBER",
    "SILENT",
    "TRAINER",
    "TRAINING",
    "VIEW",
    "Head",
    "Holding",
    "MeetingStore",
    "Member",
    "Membership",
    "Progress",
    "Roster",
    "Session",
    "Setback",
    "Stamp",
    "Standing",
    "Team",
    "View",
    "Witness",
    "formation",
    "is_group",
    "new_id",
    "questions",
    "ranked",
    "records",
    "store",
    "sweep",
    "team_name",
    "transactions",
]
