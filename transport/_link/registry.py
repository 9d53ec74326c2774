"""Backends by name, and which of them two ends will try."""

import pkgutil
from collections.abc import Sequence
from importlib import metadata

from .._runtime import BackendUnavailable
from ..backends import Backend

BUILT_IN = {
    "cuda_ipc": "transport.backends._cuda_ipc:CudaIpc",
    "nccl": "transport.backends._nccl:Nccl",
    "shm": "transport.backends._shm:Shm",
    "tcp": "transport.backends._tcp:Tcp",
    "ucx": "transport.backends._ucx:Ucx",
}
AUTO = ("cuda_ipc", "shm", "ucx", "tcp")  # fastest first; nccl only where it is named
_PRIVATE = {"cuda_ipc", "shm", "tcp"}  # these follow TLS, or stay on one host
Choice = tuple[str, ...] | None  # None is `auto`


def known() -> dict[str, str]:
    return {point.name: point.value for point in metadata.entry_points(group="rl_bridge.backends")} | BUILT_IN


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


def candidates(dialer: Choice, listener: Choice, encrypted: bool = False) -> tuple[str, ...]:
    if dialer is None or listener is None:
        return dialer or listener or tuple(name for name in AUTO if name in _PRIVATE or not encrypted)
    return tuple(name for name in dialer if name in listener)


def create(name: str) -> Backend:
    target = BUILT_IN.get(name) or known().get(name)
    if target is None:
        raise BackendUnavailable("it is not installed")
    backend: Backend = pkgutil.resolve_name(target)()
    return backend
