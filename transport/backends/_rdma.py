"""This host's RDMA devices, as the kernel lists them and as libibverbs does."""

import contextlib
import ctypes
from pathlib import Path

from .._runtime import BackendUnavailable

SYSFS = Path("/sys/class/infiniband")


def active_rdma_ports() -> list[str]:
    """As UCX names them, such as `mlx5_0:1`. This loads no library."""
    ports = []
    for state in sorted(SYSFS.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):  # a device that is being reset refuses the read
            if "ACTIVE" in state.read_text():
                ports.append(f"{state.parts[-4]}:{state.parts[-2]}")
    return ports


def is_mellanox(port: str) -> bool:
    device = port.partition(":")[0]
    return device.startswith("mlx5") or (SYSFS / device / "device/driver").resolve().name == "mlx5_core"


def load_system_verbs(ports: list[str]) -> None:
    """Put the system's libibverbs before any copy that is loaded later, or raise why it cannot drive these."""
    needs = f"RDMA on {', '.join(ports)} needs the system's libibverbs and its providers"
    remedy = "install ibverbs-providers (Debian, Ubuntu) or libibverbs (Red Hat)"
    try:
        verbs = ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        raise BackendUnavailable(f"{needs}: {remedy}") from None
    count = ctypes.c_int(0)
    verbs.ibv_get_device_list.restype = ctypes.c_void_p
    if devices := verbs.ibv_get_device_list(ctypes.byref(count)):
        verbs.ibv_free_device_list(ctypes.c_void_p(devices))
    if not count.value:
        raise BackendUnavailable(
            f"{needs}, but libibverbs loads no provider for it: {remedy}, and give a container /dev/infiniband"
        )
