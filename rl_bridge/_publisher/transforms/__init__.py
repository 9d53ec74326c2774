"""Snapshots that are computed, not copied: merged LoRA and block-wise FP8."""

from .compute import Computation
from .exchange import Exchange
from .recipe import Recipe, make_recipe

__all__ = ["Computation", "Exchange", "Recipe", "make_recipe"]
