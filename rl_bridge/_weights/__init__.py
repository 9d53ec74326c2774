"""Turns whatever the user calls weights into shards by checkpoint name."""

from .adapter_meaning import adapter_notes, check_adapter
from .conversions import Conversion, of_experts, of_model
from .destinations import fp8_destinations
from .fp8 import Which, chooser
from .lora import Factor, Lora
from .rename import Rename, Renamer, renamer
from .resolving import Weights, repeatable, resolve, shards_of
from .trainer import Trained, trained
from .views import Slice, Views

__all__ = [
    "Conversion",
    "Factor",
    "Lora",
    "Rename",
    "Renamer",
    "Slice",
    "Trained",
    "Views",
    "Weights",
    "Which",
    "adapter_notes",
    "check_adapter",
    "chooser",
    "fp8",
    "fp8_destinations",
    "of_experts",
    "of_model",
    "renamer",
    "repeatable",
    "resolve",
    "shards_of",
    "trained",
]
