"""What the two GPU backends share."""

import contextlib
import os
import socket

import torch

from .._runtime import BackendUnavailable, PeerLost, ProtocolError
from .._runtime.cuda import streams
from ._base import Setup


def own_gpu(setup: Setup) -> tuple[int, torch.device]:
    if (index := streams.gpu(setup.device)) is not None:
        return index, setup.device
    # A named backend also serves an end that has a GPU and keeps its buffers on the host.
    if (index := streams.in_use() if setup.named else None) is None:
        raise BackendUnavailable(
            f"it needs a GPU at both ends, and this end's device is {setup.device}; "
            'keep the tensors on a GPU, or pass device="cuda" to a channel'
        )
    return index, torch.device("cuda", index)


def setting(name: str, default: int, least: int, most: int) -> int:
    value = os.environ.get(name) or str(default)
    if not (value.isdecimal() and least <= int(value) <= most):
        raise BackendUnavailable(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def chunk_mib(index: int) -> int:
    """As large as the GPU has room for: a chunk costs a round trip, in which a GPU moves many megabytes.

    Sixteen links with two slots each then take an eighth of that room.
    """
    affordable = min(max(streams.room(index) >> 28, 16), 256)
    return setting("RL_BRIDGE_CUDA_CHUNK_MIB", 1 << affordable.bit_length() - 1, 1, 4096)


def slot_size(nbytes: int, chunk: int) -> int:
    """Slots grow with the messages, by doubling, so that a link with small ones holds little memory."""
    return min(1 << max(nbytes - 1, 1 << 19).bit_length(), chunk)


class Signals:
    """The few bytes with which two ends keep in step. The control connection bounds every wait here."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self.say, self.close = sock.sendall, sock.close

    def hear(self, count: int = 1) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._sock.recv(count - len(data))):
                raise PeerLost("its connection closed")
            data += more
        return data

    def expect(self, signal: bytes) -> None:
        if (heard := self.hear()) != signal:
            raise ProtocolError(f"the two ends are out of step: expected {signal!r} and heard {heard!r}")

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
