"""How child processes on one host come by a GPU and a process group."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist


def take_gpu(process: int) -> torch.device:
    """They are taken in turn, and shared once each has a process. Without any, it is the CPU."""
    if not (gpus := torch.cuda.device_count()):
        return torch.device("cpu")
    torch.cuda.set_device(process % gpus)
    return torch.device("cuda", process % gpus)


def share_gpus(ranks: int) -> bool:
    return torch.cuda.device_count() < ranks


def set_up_nccl(rank: int, size: int) -> None:
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if share_gpus(size):  # NCCL admits one rank per GPU and host.
        os.environ.update(
            NCCL_HOSTID=f"rank-{rank}", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_NET="Socket"
        )


@contextlib.contextmanager
def meeting_file() -> Iterator[str]:
    """A path for the children's `FileStore`. The file has no name, so not even SIGKILL leaves it behind."""
    with tempfile.TemporaryFile() as file:
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


@contextlib.contextmanager
def world(backend: str, meeting: str, rank: int, size: int) -> Iterator[None]:
    """torch's default process group, on loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        set_up_nccl(rank, size)
    dist.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=size)
    yield
    dist.destroy_process_group()
