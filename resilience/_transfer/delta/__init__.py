"""Lossless deltas between two versions of flat bytes. Every function is pure and may run on any thread."""

from .codec import Damaged, encode, gather, patch
from .scan import Differences, changed

__all__ = ["Damaged", "Differences", "changed", "encode", "gather", "patch"]
