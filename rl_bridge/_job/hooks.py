"""Checking that an RL framework has what its adapter relies on."""

import inspect
import pkgutil
from collections.abc import Mapping
from importlib import metadata


def require_hooks(package: str, hooks: Mapping[str, tuple[str, ...]]) -> None:
    """`hooks` maps `module:Class.method` to the parameters that it must take."""
    for hook, parameters in hooks.items():
        try:
            taken = inspect.signature(pkgutil.resolve_name(hook)).parameters
            lacking = [f"{hook}({name}=)" for name in parameters if name not in taken]
        except (ImportError, AttributeError) as error:
            lacking = [f"{hook} ({error})"]
        if lacking:
            raise ImportError(
                f"rl_bridge.{package} needs {lacking[0]}, which {package} {metadata.version(package)} lacks"
            )
