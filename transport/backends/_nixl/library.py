"""Finding and loading NIXL without its side effects, and the settings that an agent gives its UCX."""

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import ipaddress
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from ..._runtime import BackendUnavailable
from ..._runtime.cuda import streams
from .. import _rdma

VERSION = "1.5"  # the extras pin it, because this backend uses the bindings below NIXL's Python API
_RDMA_TRANSPORT = re.compile(r"all|ib|rc\w*|dc\w*|srd")
_libc = ctypes.CDLL(None)


def package() -> importlib.machinery.ModuleSpec:
    """The wheel for torch's CUDA, or else the other, which serves host memory just as well."""
    majors = ("12", "13") if (torch.version.cuda or "").startswith("12") else ("13", "12")
    for major in majors:
        if spec := importlib.util.find_spec(f"nixl_cu{major}"):
            return spec
    raise BackendUnavailable(f"NIXL is not installed: pip install 'nixl-cu{majors[0]}=={VERSION}.*'")


@functools.cache
def bindings() -> Any:
    """The compiled module alone: importing its package would close the application's logging handlers."""
    parent = package()
    name = f"{parent.name}._bindings"
    _load_verbs(Path(parent.origin or "").parents[1] / f"{parent.name}.libs")
    if name not in sys.modules:
        spec = importlib.machinery.PathFinder.find_spec(name, parent.submodule_search_locations)
        if not (spec and spec.origin and spec.loader):
            raise BackendUnavailable(f"{parent.name} has no bindings for this Python; install it again")
        _libc.dlopen(os.fsencode(spec.origin), os.RTLD_NOW)  # an import would hold the GIL meanwhile
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]


def _load_verbs(bundled: Path) -> None:
    """UCX will load both the wheel's libibverbs and the system's, each with a libnl of its own.

    A libnl that binds to the other's symbols crashes the process at exit, so each is bound to itself first.
    """
    for library in bundled.glob("libnl-route-*"):
        _libc.dlopen(bytes(library), os.RTLD_NOW | os.RTLD_DEEPBIND)
    # Made global, the system's libibverbs takes the place of the wheel's.
    _libc.dlopen(_rdma.VERBS.encode(), os.RTLD_NOW | (os.RTLD_GLOBAL if _rdma.needs_system_verbs() else 0))


@contextlib.contextmanager
def keeping_sighup() -> Iterator[None]:
    """UCX takes that signal for itself as it loads."""
    action = ctypes.create_string_buffer(256)
    _libc.sigaction(signal.SIGHUP, None, action)
    try:
        yield
    finally:
        _libc.sigaction(signal.SIGHUP, action, None)


def on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Around a call that touches this device's memory."""
    index = streams.gpu(device) if device.type == "cuda" else None
    return contextlib.nullcontext() if index is None else streams.on(index)


def why_no_rdma(local_host: str) -> str | None:
    """None if a link from this address should try RDMA."""
    if reason := _rdma.why_no_rdma():
        return reason
    ports = _rdma.active_rdma_ports()
    devices = os.environ.get("UCX_NET_DEVICES", "all")
    if devices == "all" and ipaddress.ip_address(local_host).is_loopback:
        return "a link on loopback uses no RDMA device"
    if not devices.startswith(("all", "^")) and not any(port in devices for port in ports):
        return f"UCX_NET_DEVICES={devices} names none of the active RDMA ports ({', '.join(ports)})"
    transports = os.environ.get("UCX_TLS", "all")
    if not transports.startswith("^") and not any(map(_RDMA_TRANSPORT.fullmatch, transports.split(","))):
        return f"UCX_TLS={transports} names no RDMA transport"
    return None


def expects_rdma(local_host: str) -> bool:
    """Whether a user would be surprised by a link without it."""
    chosen = "UCX_TLS" in os.environ or ipaddress.ip_address(local_host).is_loopback
    return not chosen and bool(_rdma.active_rdma_ports())


def settings(local_host: str, *, rdma: bool) -> str:
    """For the agent's UCX. NIXL leaves out whatever the user has set in the environment."""
    chosen = {"USE_MT_MUTEX": "y"}  # or a poll would spin while the progress thread works
    # No shared segments: a process that is killed while UCX makes one leaves it behind.
    if rdma:
        chosen["TLS"] = "^tcp"  # opens no port, and fails where it would otherwise fall back unseen
        if "UCX_TLS" not in os.environ:
            chosen["SHM_DEVICES"] = "^memory"  # NIXL would split "^tcp,mm" at the comma
    else:
        chosen |= {
            "TLS": "^mm",
            "TCP_CONN_NB": "y",  # UCX 1.21 crashes if the peer leaves just after a blocking connect
            "NET_DEVICES": _interface(local_host),
            "TCP_AF_PRIO": "inet6" if ":" in local_host else "inet",
            "TCP_TX_SEG_SIZE": "1M",
            "TCP_RX_SEG_SIZE": "1M",
        }
    return ",".join(f"{name}={value}" for name, value in chosen.items())


def segment_sizes() -> dict[str, str]:
    """The user's settings that the peer must share: larger segments than ours would overrun our buffers."""
    return {name: value for name, value in os.environ.items() if re.fullmatch(r"UCX_.*SEG_SIZE", name)}


def _interface(host: str) -> str:
    if ipaddress.ip_address(host).is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if any(found.address.partition("%")[0] == host for found in addresses):
            return name.partition(":")[0]
    raise BackendUnavailable(f"no network interface has the address {host}")
