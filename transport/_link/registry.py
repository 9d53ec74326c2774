"""Backends by name, and which of them two ends will try."""

import functools
import logging
import pkgutil
import sys
from collections.abc import Sequence
from importlib import metadata

from .._runtime import BackendUnavailable
from ..backends import Backend

log = logging.getLogger("transport")
BUILT_IN = {
    "cuda_ipc": "transport.backends._cuda_ipc:CudaIpc",
    "nccl": "transport.backends._nccl:Nccl",
    "nixl": "transport.backends._nixl:Nixl",
    "shm": "transport.backends._shm:Shm",
    "tcp": "transport.backends._tcp:Tcp",
    "ucx": "transport.backends._ucx:Ucx",
}
Choice = tuple[str, ...] | None  # None is `auto`


def known() -> dict[str, str]:
    return _plug_ins(tuple(sys.path)) | BUILT_IN


@functools.lru_cache(maxsize=1)
def _plug_ins(path: tuple[str, ...]) -> dict[str, str]:
    """Cached for as long as `sys.path` stays the same, since it reads every installed package's metadata."""
    return {point.name: point.value for point in metadata.entry_points(group="rl_bridge.backends")}


def choice(backend: str | Sequence[str]) -> Choice:
    """Check a user's `backend=`."""
    if backend == "auto":
        return None
    if not isinstance(backend, Sequence):
        raise TypeError(f'backend must be "auto", a name or a list of names, not {backend!r}')
    names = (backend,) if isinstance(backend, str) else tuple(backend)
    if not names:
        raise ValueError('backend= is an empty list; name a backend or pass "auto"')
    for name in names:
        if name not in BUILT_IN and name not in known():
            raise BackendUnavailable(f"there is no backend {name!r}; choose from auto, {', '.join(known())}")
    return names


def load(name: str) -> type[Backend]:
    target = BUILT_IN.get(name) or known().get(name)
    if target is None:
        raise BackendUnavailable("it is not installed")
    backend: type[Backend] = pkgutil.resolve_name(target)
    return backend


def foreground_only(names: Choice) -> str | None:
    """The first of these backends that moves bytes only while both ends wait in a call."""
    return next((name for name in names or () if not load(name).background), None)


def ranked(encrypted: bool = False) -> tuple[str, ...]:
    """What `auto` would try from this end, best first."""
    ranks = {}
    for name in known():
        try:
            backend = load(name)
            if backend.rank is not None and (backend.private or not encrypted):
                ranks[name] = backend.rank
        except Exception as error:  # a broken plug-in must not stop a job that does not name it
            log.info("passed over %s: %r", name, error)
    return tuple(sorted(ranks, key=lambda name: (-ranks[name], name)))
