"""Megatron-Core models as shards under Hugging Face checkpoint names."""

from ._shards import shards

__all__ = ["shards"]
