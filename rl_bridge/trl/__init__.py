"""TRL's trainers, with rl-bridge in place of their weight sync to a vLLM server. See docs/trl.md."""

from ._trainer import synced

__all__ = ["synced"]
