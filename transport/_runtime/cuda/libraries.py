"""The optional libraries, and the line that installs them."""

import importlib
from typing import Any

import torch

from ..errors import BackendUnavailable


def load(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        major = (torch.version.cuda or "12").partition(".")[0]
        raise BackendUnavailable(
            f"cannot import {module} ({error}); run pip install '.[cu{major}]' in rl-bridge's clone"
        ) from error
