"""What a publisher and a subscriber share: joining a job, waiting, statistics, and answering the tools."""

from .checksums import (
    CHECKSUMS,
    HOLDINGS,
    LAYOUT,
    MOVED_ON,
    CheckedPart,
    Checksums,
    Held,
    Holdings,
    Question,
    Readable,
    Unreadable,
    checksum,
)
from .counters import Counters, OperationStatistics, PeerStatistics, Statistics, lag, statistics
from .front import AsyncObject, BlockingObject, Front, drive, label, seconds, whole_number
from .reporting import RECENT, STATUS, Departure, MemberReport
from .role import Joining, Role, entered, passed_on
from .sample import Elements, Sample, changed, mapped

__all__ = [
    "CHECKSUMS",
    "HOLDINGS",
    "LAYOUT",
    "MOVED_ON",
    "RECENT",
    "STATUS",
    "AsyncObject",
    "BlockingObject",
    "CheckedPart",
    "Checksums",
    "Counters",
    "Departure",
    "Elements",
    "Front",
    "Held",
    "Holdings",
    "Joining",
    "MemberReport",
    "OperationStatistics",
    "PeerStatistics",
    "Question",
    "Readable",
    "Role",
    "Sample",
    "Statistics",
    "Unreadable",
    "changed",
    "checksum",
    "drive",
    "entered",
    "front",
    "label",
    "lag",
    "mapped",
    "passed_on",
    "seconds",
    "statistics",
    "whole_number",
]
