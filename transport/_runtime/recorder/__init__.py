"""The flight recorder: what each member and each channel has done lately. docs/tracing.md describes it."""

from .dumper import PATIENCE, Dumper
from .format import CANCELLED, DONE, FAILED, MAX_BYTES, OPEN, SUFFIX, TIMEOUT, Dump, Event, Owner
from .ring import Operation, Recorder, Total

__all__ = [
    "CANCELLED",
    "DONE",
    "FAILED",
    "MAX_BYTES",
    "OPEN",
    "PATIENCE",
    "SUFFIX",
    "TIMEOUT",
    "Dump",
    "Dumper",
    "Event",
    "Operation",
    "Owner",
    "Recorder",
    "Total",
    "format",
]
