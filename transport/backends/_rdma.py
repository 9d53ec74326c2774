"""This host's RDMA devices, as the kernel lists them and as libibverbs does."""

import contextlib
import ctypes
import mmap
from pathlib import Path

SYSFS = Path("/sys/class/infiniband")
DEVICES = Path("/dev/infiniband")
VERBS = "libibverbs.so.1"
LEAST_LOCKABLE = 1 << 30
_MLOCK_ONFAULT = 1


def active_rdma_ports() -> list[str]:
    """As UCX names them, such as `mlx5_0:1`. This loads no library."""
    ports = []
    for state in sorted(SYSFS.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):  # a device that is being reset refuses the read
            if "ACTIVE" in state.read_text():
                ports.append(f"{state.parts[-4]}:{state.parts[-2]}")
    return ports


def why_no_rdma() -> str | None:
    """Why no device can be driven here, with the remedy, or None if one can."""
    if not (ports := active_rdma_ports()):
        return "this host has no active RDMA device"
    if not any(DEVICES.glob("uverbs*")):
        return f"{ports[0]} is active, but {DEVICES} has no uverbs device: load ib_uverbs, or pass it to the container"
    if not _may_lock(LEAST_LOCKABLE):
        return "RDMA locks whole snapshots, and this process may lock too little memory: set `ulimit -l unlimited`"
    if not needs_system_verbs():
        return None
    remedy = "install ibverbs-providers (Debian, Ubuntu) or libibverbs (Red Hat)"
    try:
        verbs = ctypes.CDLL(VERBS)
    except OSError:
        return f"the libibverbs in NIXL's wheel loads no provider for {ports[0]}, and the system has none: {remedy}"
    count = ctypes.c_int(0)
    verbs.ibv_get_device_list.restype = ctypes.c_void_p
    if devices := verbs.ibv_get_device_list(ctypes.byref(count)):
        verbs.ibv_free_device_list(ctypes.c_void_p(devices))
    return None if count.value else f"libibverbs loads no provider for {ports[0]}: {remedy}"


def needs_system_verbs() -> bool:
    """The copy of libibverbs in NIXL's wheel has the provider for Mellanox devices, and loads no other."""
    devices = {port.partition(":")[0] for port in active_rdma_ports()}
    return bool(devices) and not any(
        name.startswith("mlx5") or (SYSFS / name / "device/driver").resolve().name == "mlx5_core"
        for name in devices
    )


def _may_lock(nbytes: int) -> bool:
    """Asks the kernel, since a privileged process may pass its limit. No page is touched."""
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as pages:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        return not ctypes.CDLL(None).mlock2(address, ctypes.c_size_t(nbytes), _MLOCK_ONFAULT)
