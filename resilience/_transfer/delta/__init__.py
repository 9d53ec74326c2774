"""Lossless deltas between two versions of a tile. Every function is pure and may be called from any thread."""

from .codec import Damaged, encode, patch
from .memory import checksum
from .scan import changed

__all__ = ["Damaged", "changed", "checksum", "encode", "patch"]
