"""Weight sync into SGLang. See docs/engines.md."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._replicas import PushFailed, Replicas

__all__ = ["PushFailed", "Replicas"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:  # on first use, since every SGLang process imports this package
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("._replicas", __name__), name)
