"""Who is in the job: leases, views and the stores that keep them.

`records`, `roster`, `formation` and `transactions` decide. The other modules do the I/O.
"""

from .._services import JobService
from .departures import DIED, LEFT, SILENT, Cause, Reason, farewell, first_error
from .events import MemberDump, MemberEvent, MemberOwner, MemberRecorder, read_dump
from .formation import ranked
from .meeting import MeetingStore
from .member import Membership, new_id
from .migration import fill_in_causes
from .records import (
    MEETING,
    MEMBER,
    TRAINER,
    TRAINING,
    VIEW,
    Head,
    Holding,
    MemberRecord,
    Progress,
    Setback,
    Stamp,
    Standing,
    View,
    is_group,
    team_name,
)
from .roster import Roster
from .session import Session
from .team import Team
from .witness import Witness

__all__ = [
    "DIED",
    "LEFT",
    "MEETING",
    "MEMBER",
    "SILENT",
    "TRAINER",
    "TRAINING",
    "VIEW",
    "Cause",
    "Head",
    "Holding",
    "JobService",
    "MeetingStore",
    "MemberDump",
    "MemberEvent",
    "MemberOwner",
    "MemberRecord",
    "MemberRecorder",
    "Membership",
    "Progress",
    "Reason",
    "Roster",
    "Session",
    "Setback",
    "Stamp",
    "Standing",
    "Team",
    "View",
    "Witness",
    "farewell",
    "fill_in_causes",
    "first_error",
    "formation",
    "is_group",
    "new_id",
    "questions",
    "ranked",
    "read_dump",
    "records",
    "store",
    "team_name",
    "transactions",
]
