"""A job as a whole: its coordinator, launching its ranks, watching it, and its metrics."""

from .coordinator import Coordinator
from .hooks import require_hooks
from .job import Change, Changes, Job, Member, Role, describe
from .launch import default_url, launched
from .metrics import Metrics
from .observer import Observer, decoded, observing, survey
from .text import plain

__all__ = [
    "Change",
    "Changes",
    "Coordinator",
    "Job",
    "Member",
    "Metrics",
    "Observer",
    "Role",
    "decoded",
    "default_url",
    "describe",
    "launched",
    "observing",
    "plain",
    "require_hooks",
    "survey",
]
