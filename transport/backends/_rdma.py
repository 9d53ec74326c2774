"""This host's RDMA devices, as the kernel lists them. Nothing here loads a library."""

import contextlib
from pathlib import Path

SYSFS = Path("/sys/class/infiniband")


def active_rdma_ports() -> list[str]:
    """As UCX names them, such as `mlx5_0:1`."""
    ports = []
    for state in sorted(SYSFS.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):  # a device that is being reset refuses the read
            if "ACTIVE" in state.read_text():
                ports.append(f"{state.parts[-4]}:{state.parts[-2]}")
    return ports
