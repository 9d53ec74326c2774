"""Finding and loading ucxx without its side effects, and the settings that a link gives it."""

import ctypes
import functools
import importlib
import importlib.util
import ipaddress
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..._runtime import BackendUnavailable
from .._rdma import active_rdma_ports

VERSION = "0.52"  # the extras pin it, because the only API that does not spin is private
_RDMA_TRANSPORT = re.compile(r" (rc_|dc_|ud_|srd)\w*/")
_loading = threading.Lock()
# Read once, as the libraries load. Signals belong to the application, and the cache of memory types
# goes stale under torch's allocator.
_WHILE_LOADING = {"UCX_DEBUG_SIGNO": "0", "UCX_ERROR_SIGNALS": "", "UCX_MEMTYPE_CACHE": "n"}
_DEFAULTS = {
    "TLS": "^mm",  # a process that is killed while UCX makes a shared segment leaves it behind
    "MM_ERROR_HANDLING": "y",  # or error handling rules out shared segments for a user who asks for them
    "TCP_CONN_NB": "y",  # UCX 1.21 crashes if the peer leaves just after a blocking connect
    "RNDV_THRESH": "8192",  # closing an endpoint ends a rendezvous, but not half of an eager message
}
# A peer with larger segments than ours would overrun our buffers, so these are settled by both ends.
_SEGMENTS = {
    re.compile(r"UCX_(TCP_)?[TR]X_SEG_SIZE"): {"TCP_TX_SEG_SIZE": "1M", "TCP_RX_SEG_SIZE": "1M"},
    re.compile(r"UCX_(MM_|POSIX_|SYSV_)?SEG_SIZE"): {"MM_SEG_SIZE": "8256"},
}


def _install_line() -> str:
    major = "13" if (torch.version.cuda or "").startswith("13") else "12"
    return f"pip install 'ucxx-cu{major}=={VERSION}.*'"


def check_installed() -> None:
    if importlib.util.find_spec("ucxx") is None:
        raise BackendUnavailable(f"ucxx is not installed: {_install_line()}")


def check_rdma_is_likely(local_host: str) -> None:
    """Only RDMA makes UCX faster than `tcp`. This loads nothing."""
    if not active_rdma_ports():
        raise BackendUnavailable("this host has no active RDMA device, and without one tcp is faster")
    if _is_loopback(local_host) and "UCX_NET_DEVICES" not in os.environ:
        raise BackendUnavailable("a link on loopback uses no RDMA device, and without one tcp is faster")
    check_installed()
    if (folder := _wheel_libraries()) and not any(folder.glob("ucx/libuct_ib.so*")):
        raise BackendUnavailable(
            "the UCX in the libucx wheel cannot drive RDMA devices: install a system UCX that can, "
            "and set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true"
        )


def _wheel_libraries() -> Path | None:
    """Where ucxx will find UCX, unless it will take the system's."""
    if os.environ.get("RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY", "false").lower() != "false":
        return None
    wheel = importlib.util.find_spec("libucx")
    return Path(wheel.origin).parent / "lib" if wheel and wheel.origin else None


def check_rdma(context_info: str) -> None:
    if not _RDMA_TRANSPORT.search(context_info):
        raise BackendUnavailable(
            "UCX has no RDMA transport here (see `ucx_info -d`, UCX_TLS and UCX_NET_DEVICES), so tcp is faster"
        )


def load() -> Any:
    """The module `ucxx._lib.libucxx`."""
    with _loading:
        return _load()


@functools.cache
def _load() -> Any:
    users = {name for name in os.environ if name.startswith("UCX_")}
    os.environ.update({name: value for name, value in _WHILE_LOADING.items() if name not in users})
    try:
        # This library sleeps for 0.4 s as it hooks the allocator. An import would hold the GIL meanwhile,
        # and stop every heartbeat. If it is not found here, the import says why.
        first = (_wheel_libraries() or Path()) / "libucs.so"
        ctypes.CDLL(None).dlopen(bytes(first), os.RTLD_NOW)
        version = importlib.import_module("ucxx").__version__
    except (ImportError, OSError) as error:
        raise BackendUnavailable(f"ucxx does not load ({error}): {_install_line()}") from error
    finally:
        # ucxx adds its own, which would pass for the user's and reach every other user of UCX.
        for name in [name for name in os.environ if name.startswith("UCX_") and name not in users]:
            del os.environ[name]
    if not version.startswith(f"{VERSION}."):
        raise BackendUnavailable(f"ucxx {version} is installed, but {VERSION} is needed: {_install_line()}")
    return importlib.import_module("ucxx._lib.libucxx")


def user_settings() -> dict[str, str]:
    with _loading:  # what is set during a load is not the user's
        return {name: value for name, value in os.environ.items() if name.startswith("UCX_")}


def segment_sizes(settings: Mapping[str, str]) -> dict[str, str]:
    """The part of the user's settings that the peer must share."""
    return {name: value for name, value in settings.items() if any(p.fullmatch(name) for p in _SEGMENTS)}


def options(users: Mapping[str, str], peers: Mapping[str, str], host: str) -> dict[str, str]:
    """What to give a context. These override the environment, so whatever the user has set is left out."""
    # UCX corrupts its heap when its TCP transport and the connection differ in address family.
    family = "inet6" if ":" in host else "inet"
    if users.get("UCX_TCP_AF_PRIO", family).split(",")[0] != family:
        raise BackendUnavailable(
            f"UCX_TCP_AF_PRIO must start with {family} for a link on {host}, or be unset"
        )
    chosen = _DEFAULTS | {"TCP_AF_PRIO": family} | ({"NET_DEVICES": "lo"} if _is_loopback(host) else {})
    if any(re.fullmatch(r"UCX_(POSIX_|SYSV_)?ERROR_HANDLING", name) for name in users):
        del chosen["MM_ERROR_HANDLING"]
    for pattern, defaults in _SEGMENTS.items():
        ours, theirs = (
            {
                name.removeprefix("UCX_"): size.upper()
                for name, size in side.items()
                if pattern.fullmatch(name)
            }
            for side in (users, peers)
        )
        if ours and theirs and ours != theirs:
            raise BackendUnavailable(
                f"UCX's segment sizes are {ours} here and {theirs} on the peer; set them alike"
            )
        chosen |= ours or theirs or defaults
    return {name: value for name, value in chosen.items() if f"UCX_{name}" not in users}


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
