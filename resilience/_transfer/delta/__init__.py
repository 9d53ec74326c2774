"""Lossless deltas between two versions of flat bytes. Every function is pure and may run on any thread."""

from .codec import Damaged, encode, gather, patch
from .scan import Changes, changed

__all__ = ["Changes", "Damaged", "changed", "encode", "gather", "patch"]
