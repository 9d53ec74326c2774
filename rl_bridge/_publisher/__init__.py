"""`Publisher`: a trainer rank's snapshots, and its part in making a version complete."""

from .publisher import Publisher, Report, Update
from .publishing import Publishing
from .tracking import Ticket

__all__ = ["Publisher", "Publishing", "Report", "Ticket", "Update"]
