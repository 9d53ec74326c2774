"""TCP: chunks dealt round-robin over parallel streams, each followed by its checksum."""

import contextlib
import functools
import os
import socket
import ssl
import struct
from collections.abc import Callable, Sequence

import torch
import xxhash

from .._runtime import (
    CPU,
    BackendUnavailable,
    Buffer,
    PeerLost,
    ProtocolError,
    descriptors,
    empty,
    fault_point,
    give_back,
    host_view,
)
from ._base import Backend, Setup
from ._payload import Chunk, Payload
from ._pipe import tune_if_local

_CHUNK = 2 << 20  # small enough to be in the cache still when it is hashed
_MAX_STREAMS = 64
_Vectored = Callable[[list[memoryview]], int]


class Tcp(Backend):
    """Parallel TCP streams, with checksums."""

    rank = 10
    private = True
    inline_bytes = 4 << 20  # past this, parallel streams gain more than their threads cost

    def __init__(self) -> None:
        self._streams: list[_Stream] = []

    def open(self, setup: Setup) -> None:
        wanted = _wanted_streams(self)
        if not (count := min(wanted, int.from_bytes(setup.exchange(bytes([wanted]))))):
            raise ProtocolError("the peer asked for no streams")
        descriptors.afford(self, count - 1)
        for _ in range(count):
            # Twice the lease, so that the control connection names a frozen peer first.
            self._streams.append(_Stream(setup.stream(), patience=2 * setup.lease))
        self._together = setup.together

    def send(self, payload: Payload) -> None:
        self._deal(payload, functools.partial(_Stream.send, buffer=payload.buffer))

    def recv(self, payload: Payload) -> None:
        fault_point("tcp.receiving", payload)
        self._deal(payload, _Stream.recv)

    def _deal(self, payload: Payload, work: "Callable[[_Stream, Sequence[Chunk]], None]") -> None:
        chunks, count = payload.chunks(max(_CHUNK, payload.grain)), len(self._streams)
        jobs = [
            functools.partial(work, s, chunks[i::count]) for i, s in enumerate(self._streams[: len(chunks)])
        ]
        try:
            self._together(jobs, self.abort)
        except BlockingIOError:
            raise PeerLost("a data stream moved nothing for twice the lease") from None
        finally:
            for stream in self._streams:
                give_back(stream.scratch)  # after a large grain, since a holder has streams for every reader

    def abort(self) -> None:
        for stream in self._streams:
            with contextlib.suppress(OSError):
                stream.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        descriptors.afford(self, 0)
        while self._streams:
            self._streams.pop().sock.close()


def _wanted_streams(link: Tcp) -> int:
    usual = min(4, len(os.sched_getaffinity(0)))
    value = os.environ.get("RL_BRIDGE_TCP_STREAMS") or str(1 + descriptors.afford(link, usual - 1))
    if not (value.isdecimal() and 1 <= int(value) <= _MAX_STREAMS):
        raise BackendUnavailable(f"RL_BRIDGE_TCP_STREAMS must be from 1 to {_MAX_STREAMS}, not {value!r}")
    return int(value)


class _Stream:
    def __init__(self, sock: socket.socket, patience: float) -> None:
        self.sock = sock
        self._count = 0
        self.scratch = empty((0,), torch.uint8, CPU)
        self._write: _Vectored
        self._read: _Vectored
        if isinstance(sock, ssl.SSLSocket):
            sock.settimeout(patience)  # ssl would try again after the kernel's timeouts
            self._write, self._read = (
                lambda rest: sock.send(rest[0]),
                lambda rest: sock.recv_into(rest[0], len(rest[0])),
            )
        else:
            # The kernel's own timeouts: Python's would add a poll to every call.
            timeout = struct.pack("ll", int(patience), int(patience % 1 * 1e6))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
            self._write, self._read = (
                sock.sendmsg,
                lambda rest: sock.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0],
            )
        tune_if_local(sock)

    def _room_for(self, chunk: Chunk) -> memoryview:
        if len(self.scratch) < chunk.nbytes:
            self.scratch = empty((max(_CHUNK, 1 << (chunk.nbytes - 1).bit_length()),), torch.uint8, CPU)
        return host_view(self.scratch.data_ptr(), chunk.nbytes)

    def send(self, chunks: Sequence[Chunk], buffer: Buffer | None) -> None:
        for chunk in chunks:
            views = chunk.host_views()
            if views is None:
                views = [self._room_for(chunk)]
                chunk.pack(self.scratch)
            elif buffer and buffer.fd is not None and not isinstance(self.sock, ssl.SSLSocket):
                self._lend(chunk, buffer.fd, buffer.tensor.data_ptr(), self._checksum(views))
                continue
            _exhaust([*views, memoryview(self._checksum(views))], self._write)

    def _lend(self, chunk: Chunk, fd: int, base: int, checksum: bytes) -> None:
        """Send pages of shared memory without a copy. Should they change on the way, the checksum fails."""
        for address, size in chunk.host_ranges(chunk.nbytes) or ():
            at, stop = address - base, address - base + size
            while at < stop:
                at += os.sendfile(self.sock.fileno(), fd, at, stop - at)
        self.sock.sendall(checksum)

    def recv(self, chunks: Sequence[Chunk]) -> None:
        claimed = memoryview(bytearray(8))
        for chunk in chunks:
            direct = chunk.host_views()
            views = direct or [self._room_for(chunk)]
            _exhaust([*views, claimed], self._read)
            if self._checksum(views) != claimed:
                raise ProtocolError(
                    f"the checksum of the chunk at byte {chunk.offset} is wrong: it was damaged"
                )
            if not direct:
                chunk.unpack(self.scratch)
            chunk.done = True

    def _checksum(self, views: list[memoryview]) -> bytes:
        self._count += 1
        state = xxhash.xxh3_64(self._count.to_bytes(8))  # a chunk out of place fails too
        for view in views:
            state.update(view)
        return state.digest()


def _exhaust(views: list[memoryview], call: _Vectored) -> None:
    """Repeat a vectored call until it has moved every byte."""
    while views:
        moved = call(views)
        if not moved:
            raise PeerLost("its connection closed")
        while views and moved >= len(views[0]):
            moved -= len(views.pop(0))
        if moved:
            views[0] = views[0][moved:]
