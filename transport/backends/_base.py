"""What a backend implements, and what it is given."""

import abc
import socket
import threading
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

import torch

from .._runtime import CPU, Buffer
from ._payload import Payload
from ._pipe import Pipe, SocketPipe


class Attendance:
    """Counts the owner's calls that wait in this library, for backends that may work only during one."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting = 0

    def __enter__(self) -> None:
        with self._changed:
            self._waiting += 1
            self._changed.notify_all()

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._waiting -= 1

    def wait(self, timeout: float) -> bool:
        """Whether the owner waits in a call now, or starts to within `timeout` seconds."""
        with self._changed:
            return self._changed.wait_for(lambda: self._waiting > 0, timeout)


class Setup(Protocol):
    """One end's view of a link that is being opened. Both ends must make the same calls in the same order."""

    sending: bool
    """Whether this end sends the bytes."""
    named: bool
    """False when `auto` is trying this backend."""
    device: torch.device
    """Where this end's tensors are expected to live. Tensors from other devices must work too."""
    local_host: str
    """This end's IP address on the control connection."""
    lease: float
    aborted: threading.Event
    """Set when the peer's half has failed or the link is gone. `open` should then raise soon."""
    attendance: Attendance

    def exchange(self, data: bytes = b"") -> bytes:
        """Swap a small message with the peer. Raises if the peer's half has failed."""

    def stream(self) -> socket.socket:
        """A new blocking TCP connection to the peer, authenticated, which the backend must close.

        With TLS on it is an `ssl.SSLSocket`: it takes no flags or vectors, and serves one thread at a time,
        though any thread may call `shutdown`.
        """

    def together(self, jobs: Sequence[Callable[[], None]], abort: Callable[[], None]) -> None:
        """Run jobs on parallel threads until all end. The first failure calls `abort` and is raised."""


class Backend(abc.ABC):
    """One end of a link's data path.

    All methods but `abort` block, and are called on worker threads, one at a time. The link keeps order,
    credits, acknowledgements and liveness: each `send` is met by one `recv` of the same length, never 0.
    """

    rank: ClassVar[int | None] = None
    """`auto` tries higher ranks first: `tcp` has 10, RDMA 20 to 30, and shared memory 40 to 50.

    None means that it is used only where it is named.
    """
    same_host: ClassVar[bool] = False
    """Whether it works only between processes on one host."""
    private: ClassVar[bool] = False
    """Whether its bytes stay on one host or on `Setup.stream`. With TLS on, `auto` tries no other backend."""
    background: ClassVar[bool] = True
    """Whether it can send while its owner is not waiting in a call, as a relay must."""
    rdma: bool = False
    """Set by `open` if this link's bytes travel by RDMA."""
    inline_bytes: int = 0
    """A channel sends host payloads up to this size with their header, through `pipe`, and not through `send`."""
    device: torch.device = CPU
    """Where received tensors are made when the receiver names no device."""
    durable_mappings: bool = False
    """Whether a tensor from `attach` stays readable after the peer dies."""

    @abc.abstractmethod
    def open(self, setup: Setup) -> None:
        """Connect to the peer's half. Raise `BackendUnavailable`, with the remedy, if that cannot work."""

    @abc.abstractmethod
    def send(self, payload: Payload) -> None:
        """Return when the payload's tensors may be changed."""

    @abc.abstractmethod
    def recv(self, payload: Payload) -> None:
        """Fill the payload's tensors. Once this returns or raises, nothing may write to them."""

    @abc.abstractmethod
    def abort(self) -> None:
        """Make the running call, and any later one, raise soon. Called on any thread; must not block."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release everything. Called once, last, also when `open` has failed."""

    def pipe(self, setup: Setup) -> Pipe:
        """A stream for a channel's headers, which the link closes. Called at both ends, right after `open`."""
        return SocketPipe(setup.stream(), sending=setup.sending)

    def share(self, buffer: Buffer) -> bytes | None:
        """A handle with which the receiving end can map the buffer, or None if it cannot."""
        return None

    def attach(self, handle: bytes) -> torch.Tensor:
        """The shared buffer as a uint8 tensor, only to be read. Called once for each `share`."""
        raise NotImplementedError(f"{type(self).__name__} shares no buffers")
