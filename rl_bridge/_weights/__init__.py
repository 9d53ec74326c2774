"""Turns whatever the user calls weights into shards by checkpoint name."""

from .adapter_meaning import adapter_notes, check_adapter
from .destinations import fp8_destinations
from .experts import packing
from .fp8 import Which, chooser
from .rename import Rename, Renamer, renamer
from .resolving import Weights, repeatable, resolve, shards_of
from .trainer import Factor, Lora, Trained, trained

__all__ = [
    "Factor",
    "Lora",
    "Rename",
    "Renamer",
    "Trained",
    "Weights",
    "Which",
    "adapter_notes",
    "check_adapter",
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
