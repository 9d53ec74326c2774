"""Snapshots that are computed, not copied: merged LoRA and block-wise FP8."""

from .exchange_role import ExchangingPublisher
from .pipeline import Pipeline, Prepared

__all__ = ["ExchangingPublisher", "Pipeline", "Prepared"]
