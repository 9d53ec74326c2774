"""The flight recorder: what each of its owners has done lately. docs/monitoring.md describes it."""

from .dumper import PATIENCE, Dumper
from .format import CANCELLED, DONE, FAILED, MAX_BYTES, OPEN, SUFFIX, TIMEOUT, Count, Dump, Event, Owner, Time
from .ring import BaseRecorder, Operation, Recorder, Total

__all__ = [
    "CANCELLED",
    "DONE",
    "FAILED",
    "MAX_BYTES",
    "OPEN",
    "PATIENCE",
    "SUFFIX",
    "TIMEOUT",
    "BaseRecorder",
    "Count",
    "Dump",
    "Dumper",
    "Event",
    "Operation",
    "Owner",
    "Recorder",
    "Time",
    "Total",
    "format",
]
