"""Setting a test's process up for a real GPU."""

import os

import torch


def one_gpu():
    import cupy  # noqa: F401  A cold import can outlast the tests' short lease.

    torch.cuda.set_device(0)


def nccl_host():
    """NCCL refuses two ranks on one GPU unless it takes them for two hosts. This tests behaviour, not speed."""
    import cupy  # noqa: F401
    import nccl.core  # noqa: F401

    os.environ.update(
        NCCL_HOSTID=f"test-{os.getpid()}",
        NCCL_P2P_DISABLE="1",
        NCCL_SHM_DISABLE="1",
        NCCL_NET="Socket",
        NCCL_SOCKET_IFNAME="lo",
    )
    torch.cuda.set_device(os.getpid() % torch.cuda.device_count())
