"""Turns whatever the user calls weights into shards by checkpoint name."""

from .destinations import fp8_destinations
from .experts import packing
from .fp8 import Which, chooser
from .rename import Rename, renamer
from .resolving import Weights, repeatable, resolve, shards_of
from .trainer import Factor, Lora, Trained, trained

__all__ = [
    "Factor",
    "Lora",
    "Rename",
    "Trained",
    "Weights",
    "Which",
    "chooser",
    "experts",
    "fp8",
    "fp8_destinations",
    "packing",
    "renamer",
    "repeatable",
    "resolve",
    "shards_of",
    "trained",
]
