"""TRL's trainers, with rl-bridge in place of their weight sync to a vLLM server. See docs/frameworks.md."""

from ._trainer import synced

__all__ = ["synced"]
