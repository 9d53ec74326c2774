"""One link's UCX worker: numbered messages, waiting without spinning, and a stop that is safe."""

import ctypes
import secrets
import select
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from ..._runtime import BackendUnavailable, PeerLost, msgpack
from .._base import Setup
from .context import Context
from .endpoints import Endpoint, Range, UcxRequest, receive
from .listener import UcxListener

T = TypeVar("T")
_SECRET = 16
_SPIN = 0.002  # how long to stay awake when UCX has no event to sleep on
_yield_core = ctypes.CDLL(None).sched_yield  # os.sched_yield keeps the GIL in older Pythons


class _Invitation(msgspec.Struct):
    host: str
    port: int
    secret: bytes


_invitations = msgspec.msgpack.Decoder(_Invitation)


class UcxWorker:
    """Used by one thread at a time, and UCX runs only while that thread waits here.

    The context's lock is held for each call into UCX, and never while waiting for the peer.
    `side` is a TCP connection to the peer: its closing ends every wait.
    """

    def __init__(self, ucx: Any, context: Context, side: socket.socket, setup: Setup) -> None:
        self._ucx, self._side, self._setup = ucx, side, setup
        self._context, self._lock = context, context.lock
        with self._lock:
            self._worker = ucx.UCXWorker(context.native)
            self._worker.init_blocking_progress_mode()
        self._poll = select.poll()
        self._poll.register(self._worker.epoll_file_descriptor, select.POLLIN)
        side.setblocking(False)
        self._poll.register(side, select.POLLRDHUP)
        self._endpoint: Endpoint | None = None
        self._pending: dict[int, UcxRequest] = {}
        self._first_tag = 0
        self.posted = 0
        """The number of the next message."""

    def accept(self) -> None:
        host, secret = self._setup.local_host, secrets.token_bytes(_SECRET)
        with self._lock:
            listener = UcxListener(self._worker, host, secret)
        try:
            self._setup.exchange(msgspec.msgpack.encode(_Invitation(host, listener.port, secret)))
            self._endpoint = self._wait(listener.admitted)
        finally:
            with self._lock:
                listener.close()
        self._begin(secret)

    def connect(self) -> None:
        invitation = msgpack.from_peer(_invitations, self._setup.exchange())
        try:
            with self._lock:
                self._endpoint = Endpoint.connect(self._worker.handle, invitation.host, invitation.port)
                self._add(self._endpoint.say(invitation.secret))
            self._begin(invitation.secret)
        except PeerLost as error:
            if self._setup.aborted.is_set():
                self._setup.exchange()  # raises, and leaves the explanation to the peer
            raise BackendUnavailable(
                f"UCX cannot reach {invitation.host} ({error}); see UCX_TLS and UCX_NET_DEVICES on both sides"
            ) from None

    def _begin(self, secret: bytes) -> None:
        # A worker matches tags whoever sent them, so what a stranger sent before it was refused must not fit.
        self._first_tag = int.from_bytes(secret[:8])
        self.settle()
        self.posted = 0

    def send(self, memory: Range) -> None:
        assert self._endpoint
        with self._lock:
            self._add(self._endpoint.send(memory, self._tag(self.posted)))

    def recv(self, memory: Range) -> None:
        """Only for a message that has been offered: closing the endpoint would not end any other receive."""
        with self._lock:
            self._add(receive(self._worker.handle, memory, self._tag(self.posted)))

    def _add(self, request: UcxRequest) -> None:
        self._pending[self.posted] = request
        self.posted += 1

    def _tag(self, number: int) -> int:
        return (self._first_tag + number) % (1 << 64)

    def offered(self, number: int) -> Any:
        """A true value with the message's `length`, if the peer has offered it."""
        with self._lock:
            return self._worker.tag_probe(self._ucx.UCXXTag(self._tag(number)))

    def length(self, number: int) -> int:
        """Wait for the peer to offer a message."""
        return int(self._wait(lambda: self.offered(number)).length)

    def finish(self, stop: int) -> None:
        """Wait for every message before the number `stop`."""
        for number in [number for number in self._pending if number < stop]:
            self._wait(self._pending[number].ended)
            self._pending.pop(number).check()

    def settle(self) -> None:
        """Wait until both ends have finished. Before that, the peer may need bytes that UCX has only queued."""
        self.finish(self.posted)
        self._side.sendall(b".")
        self._poll.modify(self._side, select.POLLRDHUP | select.POLLIN)
        self._wait(self._heard)
        self._poll.modify(self._side, select.POLLRDHUP)

    def _heard(self) -> bytes | None:
        try:
            return self._side.recv(1)
        except BlockingIOError:
            return None

    def _wait(self, result: Callable[[], T | None]) -> T:
        started = active = time.monotonic()
        closed = False
        while True:
            with self._lock:
                if value := result():
                    return value
                self._worker.progress()
                if value := result():
                    return value
                armed = self._worker.arm()
            now = time.monotonic()
            if closed or self._setup.aborted.is_set():
                raise PeerLost("its connection closed")
            if now - active > 2 * self._setup.lease:  # twice, so that the control connection speaks first
                raise PeerLost("UCX moved nothing for twice the lease")
            if armed:
                events = self._poll.poll(100)
                active = time.monotonic() if events else active
            else:  # events came meanwhile, or the peer's shared-memory queue is full, which has no event
                if now - started > _SPIN:
                    time.sleep(min((now - started) / 50, 0.01))
                else:
                    _yield_core()  # the peer may be waiting for it
                events = self._poll.poll(0)
            closed = any(mask & ~select.POLLIN for _, mask in events)

    def close(self) -> None:
        """Afterwards UCX touches no memory that it was given. Cancelling a request would not achieve that."""
        if self._endpoint:
            with self._lock:
                self._endpoint.close()
        # A device may still be writing, so receives get time to end. Sends behind a full shared-memory queue
        # and halves of eager messages never do; they move only in `progress`, and go with the worker.
        deadline = time.monotonic() + (0.05 if self._setup.sending else 2.0)
        while not self._drained() and time.monotonic() < deadline:
            time.sleep(0.001)
        with self._lock:
            for request in self._pending.values():
                request.release()
            self._endpoint = self._worker = None  # the last reference: this destroys the worker
        self._pending.clear()
        del self._context  # an error's traceback may keep this object, which must not keep the devices open

    def _drained(self) -> bool:
        with self._lock:
            self._worker.progress()
            # ucxx would allocate for each unread message and wait for it, whatever its size and sender.
            while self._worker.tag_probe(self._ucx.UCXXTag(0), self._ucx.UCXXTagMask(0)):
                self._add(receive(self._worker.handle, memoryview(bytearray(1)), 0, mask=0))
            return all(request.ended() for request in self._pending.values())
