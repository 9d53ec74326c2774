"""CUDA C++ kernels, which CuPy compiles at their first launch."""

import functools
import logging
from collections.abc import Callable
from importlib import resources
from typing import Any

import numpy as np
import torch

from ..errors import BackendUnavailable
from . import driver
from .libraries import load

log = logging.getLogger("transport")
THREADS = 256


class Kernel:
    """A function in a file of this package. All of its parameters are addresses or 64-bit integers."""

    def __init__(self, file: str, name: str, **constants: int) -> None:
        self.name, self._file, self._constants = name, file, {"THREADS": THREADS, **constants}

    @functools.cached_property
    def source(self) -> str:
        constants = "".join(f"#define {name} {value}\n" for name, value in self._constants.items())
        return constants + resources.files(__package__).joinpath(self._file).read_text()

    @functools.cached_property
    def _compiled(self) -> Any:
        return load("cupy").RawKernel(self.source, self.name)

    def launch(self, index: int, stream: torch.cuda.Stream, blocks: int, *arguments: int) -> None:
        with driver.on(index), load("cupy").cuda.Stream.from_external(stream):
            self._compiled((blocks,), (THREADS,), tuple(map(np.uint64, arguments)))


def checked(what: str, index: int, trial: Callable[[], bool]) -> bool:
    """Whether a kernel runs and gets a sample right. If not, the log says why."""
    try:
        if not trial():
            raise RuntimeError("it got a sample wrong")
    except Exception as error:
        level = logging.INFO if isinstance(error, BackendUnavailable) else logging.WARNING
        log.log(level, "%s on GPU %d go through torch, without their own kernel: %s", what, index, error)
        return False
    return True
