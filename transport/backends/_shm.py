"""Shared memory on one host: memfds passed over a Unix socket.

Messages go through a ring that stays in the CPU's cache, so the sender's copy overlaps the receiver's.
A large message in contiguous memory is offered in place first, which saves a copy if the receiver may read it.
A shared buffer, such as a snapshot, is mapped and read in place.
"""

import contextlib
import functools
import hmac
import logging
import os
import secrets
import socket
import struct
from collections.abc import Iterable, Iterator

import torch

from .._runtime import BackendUnavailable, Buffer, PeerLost, descriptors, fault_point, map_fd, memfd
from ._base import Backend, Setup
from ._payload import Chunk, Payload
from ._peer_memory import MAX_RANGES, PeerMemory
from ._ring import Ring, new_descriptors

log = logging.getLogger("transport")
_SLOT = 2 << 20
_SLOTS = 4
_SECRET = 16
_LEAST_OFFER = 16 << 20
_READERS = 4
_RANGE = struct.Struct("QQ")
_WRITTEN, _READ, _OFFER, _REFUSED, _VALID = b"w", b"r", b"o", b"n", b"v"


class Shm(Backend):
    """Shared memory, between processes of one host."""

    rank = 40
    same_host = private = True
    durable_mappings = True
    inline_bytes = 16 << 20

    def __init__(self) -> None:
        self._sock: socket.socket
        self._owned = contextlib.ExitStack()
        self._slots: tuple[torch.Tensor, ...] = ()
        self._turn = 0
        self._unread = 0
        self._offering = True
        self._aborted = False

    def open(self, setup: Setup) -> None:
        (self._accept if setup.sending else self._connect)(setup)
        with self._passed(setup, [memfd(_SLOT * _SLOTS)] if setup.sending else [], 1) as (fd,):
            self._slots = map_fd(fd, writable=setup.sending).split(_SLOT)
        self._together = setup.together

    def pipe(self, setup: Setup) -> Ring:
        with self._passed(setup, new_descriptors() if setup.sending else [], 3) as fds:
            ring = Ring(*fds, sending=setup.sending)
            del fds[1:]
        return ring

    @contextlib.contextmanager
    def _passed(self, setup: Setup, made: Iterable[int], count: int) -> Iterator[list[int]]:
        """At both ends, the descriptors that the sending end has made. Those left in the list are closed."""
        fds: list[int] = []
        try:
            fds.extend(made)
            if setup.sending:
                socket.send_fds(self._sock, [b"p"], fds)
            setup.exchange()  # so that the receiving end never waits for a peer that has failed
            fds = fds or self._received(count)
            yield fds
        finally:
            for fd in fds:
                os.close(fd)

    def _received(self, count: int) -> list[int]:
        fds = socket.recv_fds(self._sock, 1, count)[1]
        for fd in fds:
            os.set_inheritable(fd, False)
        if len(fds) < count:
            for fd in fds:
                os.close(fd)
            raise PeerLost("its shared memory did not arrive (is this process out of file descriptors?)")
        return fds

    def _accept(self, setup: Setup) -> None:
        name, secret = secrets.token_bytes(_SECRET), secrets.token_bytes(_SECRET)
        with descriptors.own(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) as listener:
            listener.bind(_address(name))
            listener.listen()
            listener.setblocking(False)
            setup.exchange(name + secret)
            setup.exchange()  # by now the peer has connected and sent the secret
            while True:
                sock = self._owned.enter_context(listener.accept()[0])
                with contextlib.suppress(OSError):
                    if hmac.compare_digest(sock.recv(_SECRET, socket.MSG_DONTWAIT), secret):
                        break
                sock.close()
        sock.setblocking(True)
        self._sock = descriptors.own(sock)

    def _connect(self, setup: Setup) -> None:
        self._sock = self._owned.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        descriptors.own(self._sock).settimeout(setup.lease)
        invitation = setup.exchange()
        try:
            self._sock.connect(_address(invitation[:_SECRET]))
        except ConnectionRefusedError:
            raise BackendUnavailable("the peer is on another host, or in another network namespace") from None
        self._sock.send(invitation[_SECRET:])
        self._sock.setblocking(True)
        setup.exchange()

    def send(self, payload: Payload) -> None:
        if self._offering and payload.nbytes >= _LEAST_OFFER and self._offer(payload):
            return
        for chunk in payload.chunks(_SLOT):
            if self._unread == _SLOTS:
                self._await_peer()
                self._unread -= 1
            chunk.pack(self._next_slot())
            self._unread += 1
            self._sock.send(_WRITTEN)

    def recv(self, payload: Payload) -> None:
        for chunk in payload.chunks(_SLOT):
            if (word := self._await_peer()).startswith(_OFFER):
                if self._take(word[1:], payload.chunks(_SLOT)):
                    return
                self._await_peer()
            chunk.unpack(self._next_slot())
            chunk.done = True
            self._sock.send(_READ)

    def _offer(self, payload: Payload) -> bool:
        """Whether the peer has read the payload in place."""
        (whole,) = payload.chunks(payload.nbytes + -payload.nbytes % 16)
        if not (ranges := whole.host_ranges(MAX_RANGES)):
            return False
        self._sock.send(_OFFER + b"".join(_RANGE.pack(*span) for span in ranges))
        while self._unread:
            self._await_peer()
            self._unread -= 1
        self._offering = self._await_peer() == _READ
        if self._offering:
            self._sock.send(_VALID)
        return self._offering

    def _take(self, offer: bytes, chunks: list[Chunk]) -> bool:
        pid, _, _ = struct.unpack("iII", self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        memory = PeerMemory(pid, list(_RANGE.iter_unpack(offer)))

        def read(part: list[Chunk]) -> None:
            scratch = torch.empty(_SLOT, dtype=torch.uint8, device="cpu")  # untouched unless it is needed
            for chunk in part:
                if self._aborted:
                    raise PeerLost("its connection closed")
                fault_point("shm.read_in_place", chunk.offset)
                memory.read(chunk, scratch)

        step = -(-len(chunks) // min(_READERS, len(os.sched_getaffinity(0))))
        jobs = [functools.partial(read, chunks[at : at + step]) for at in range(0, len(chunks), step)]
        try:
            self._together(jobs, lambda: None)
        except OSError as error:
            log.info("the peer's memory cannot be read in place (%s), so shm copies through its ring", error)
            self._sock.send(_REFUSED)
            return False
        self._sock.send(_READ)
        self._await_peer()  # only a sender that still waits has kept its tensors unchanged until now
        for chunk in chunks:
            chunk.done = True
        return True

    def share(self, buffer: Buffer) -> bytes | None:
        if buffer.fd is None:
            return None
        socket.send_fds(self._sock, [b"s"], [buffer.fd])
        return b""

    def attach(self, handle: bytes) -> torch.Tensor:
        (fd,) = self._received(1)
        try:
            return map_fd(fd, writable=False)
        finally:
            os.close(fd)

    def abort(self) -> None:
        self._aborted = True
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._owned.close()
        self._slots = ()

    def _next_slot(self) -> torch.Tensor:
        self._turn += 1
        return self._slots[self._turn % _SLOTS]

    def _await_peer(self) -> bytes:
        if not (word := self._sock.recv(1 + MAX_RANGES * _RANGE.size)):
            raise PeerLost("its connection closed")
        return word


def _address(name: bytes) -> str:
    return f"\0rl-bridge-{name.hex()}"  # the abstract namespace leaves no file behind
