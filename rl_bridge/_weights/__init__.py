"""Turns whatever the user calls weights into shards by checkpoint name."""

from .adapter_meaning import check_adapter, has_peft_model
from .conversions import Conversion, of_experts, of_model
from .fp8 import Which, chooser, fp8_destinations
from .fsdp import any_gathered
from .lora import Factor, Lora
from .rename import Rename, Renamer, renamer
from .resolving import Weights, repeatable, resolve
from .shards import shards_of
from .trainer import Float32Shards, Trained
from .views import Slice, Views

__all__ = [
    "Conversion",
    "Factor",
    "Float32Shards",
    "Lora",
    "Rename",
    "Renamer",
    "Slice",
    "Trained",
    "Views",
    "Weights",
    "Which",
    "any_gathered",
    "check_adapter",
    "chooser",
    "fp8",
    "fp8_destinations",
    "has_peft_model",
    "of_experts",
    "of_model",
    "renamer",
    "repeatable",
    "resolve",
    "shards_of",
]
