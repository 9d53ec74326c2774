"""A non-blocking two-rank communicator, through nccl4py. Only a GPU's owning thread calls into this."""

import os
from typing import Any

import torch

from ..errors import BackendUnavailable, PeerLost
from .libraries import load

_OLDEST = 22807  # 2.28.7, the first with ncclCommRevoke
_SUCCESS, _IN_PROGRESS = 0, 7


def check() -> None:
    """torch is imported by now, so nccl4py finds torch's libnccl loaded and shares it."""
    if os.environ.get("NCCL_COMM_ID"):
        raise BackendUnavailable("NCCL_COMM_ID would give every link the same communicator; unset it")
    if os.environ.get("NCCL_COMM_BLOCKING", "0") != "0":
        raise BackendUnavailable("NCCL_COMM_BLOCKING would make a dead peer hang this process; unset it")
    bindings = load("nccl.bindings.nccl")  # nccl.core's get_version reads all of libnccl, holding the GIL
    try:
        version = bindings.get_version()
    except RuntimeError as error:
        raise BackendUnavailable(
            "libnccl was not found; install a CUDA build of torch 2.11 or later"
        ) from error
    if version < _OLDEST:
        raise BackendUnavailable(
            f"NCCL {version // 10000}.{version // 100 % 100}.{version % 100} cannot revoke a communicator; "
            "install torch 2.11 or later, which has 2.28.9"
        )


def unique_id() -> bytes:
    return bytes(load("nccl.core").get_unique_id())


class Communicator:
    """Rank 0 sends and rank 1 receives. After each call but `abort`, poll `ready` before the next."""

    def __init__(self, unique_id: bytes, sending: bool) -> None:
        self._nccl, self._sending = load("nccl.core"), sending
        self._comm: Any = self._nccl.Communicator.init(
            nranks=2,
            rank=0 if sending else 1,
            unique_id=self._nccl.UniqueId.from_bytes(unique_id),
            config=self._nccl.NCCLConfig(blocking=False),
        )

    def launch(self, data: torch.Tensor, stream: int) -> None:
        if self._sending:
            self._comm.send(data, 1, stream=stream)
        else:
            self._comm.recv(data, 0, stream=stream)

    def ready(self) -> bool:
        """Whether the last call has taken effect. Raises the communicator's error, if it has one."""
        state = int(self._comm.get_async_error())
        if state not in (_SUCCESS, _IN_PROGRESS):
            raise PeerLost(
                f"NCCL reports: {self._nccl.get_error_string(state)} {self._comm.get_last_error()}"
            )
        return state == _SUCCESS

    def revoke(self) -> None:
        self._comm.revoke()

    def abort(self) -> None:
        """Frees everything without the peer's help. It blocks until every kernel on the GPU has ended."""
        self._comm.abort()
