"""Weight sync into vLLM. See docs/engines.md."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._replicas import PushFailed, Replicas
    from ._trainer import TrainerInfo

__all__ = ["PushFailed", "Replicas", "TrainerInfo"]

# Loaded on first use: every vLLM process imports this package, and `Replicas` needs no vLLM.
_HOMES = {"PushFailed": "._replicas", "Replicas": "._replicas", "TrainerInfo": "._trainer"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
