"""A pipe in shared memory: a ring of bytes, and two eventfds that count those written and those read.

The counts pass through the kernel, so neither end needs a memory barrier or a lock.
"""

import contextlib
import mmap
import os
import select
import socket
from collections.abc import Sequence

from .._runtime import PeerLost, ProtocolError, descriptors, memfd
from ._pipe import STEP, Bytes, Pipe

_SIZE = 4 << 20
_RETURNED_AT_ONCE = _SIZE // 8


class Ring(Pipe):
    """Made at both ends of a Unix socket, over which the sending end passes the descriptors."""

    fallible = False
    event = select.POLLIN

    def __init__(self, sock: socket.socket, *, sending: bool) -> None:
        with contextlib.ExitStack() as cleanup:
            fds: list[int] = []
            cleanup.callback(_close_all, fds)
            if sending:
                fds.append(memfd(_SIZE))
                for _ in range(2):
                    fds.append(descriptors.own(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)))
                socket.send_fds(sock, [b"p"], fds)
            else:
                fds += socket.recv_fds(sock, 1, 3)[1]
                for fd in fds:
                    os.set_inheritable(fd, False)
            if len(fds) != 3:
                raise PeerLost("its shared memory did not arrive (is this process out of file descriptors?)")
            protection = mmap.PROT_READ | (mmap.PROT_WRITE if sending else 0)
            mapping = mmap.mmap(fds[0], _SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE, protection)
            descriptors.parents_only(mapping).madvise(mmap.MADV_DONTFORK)
            self._ours, self._theirs = (fds[1], fds[2]) if sending else (fds[2], fds[1])
            del fds[1:]
        self._memory = memoryview(mapping)
        self._at = 0
        self._usable = _SIZE if sending else 0  # room to write to, or bytes to read
        self._unreturned = 0

    def write(self, views: Sequence[Bytes]) -> int:
        memory, at = self._memory, self._at
        stop = at + self._most(STEP)
        for view in views:
            if (end := at + len(view)) >= stop:
                memory[at:stop], at = view[: stop - at], stop
                break
            memory[at:end], at = view, end
        if moved := at - self._at:
            self._advance(moved)
            os.eventfd_write(self._ours, moved)
        return moved

    def read_into(self, views: Sequence[memoryview]) -> int:
        self._give_back()
        memory, at = self._memory, self._at
        stop = at + self._most(1)
        for view in views:
            if (end := at + len(view)) >= stop:
                view[: stop - at], at = memory[at:stop], stop
                break
            view[:], at = memory[at:end], end
        self._advance(moved := at - self._at)
        self._unreturned += moved
        self._give_back()
        return moved

    def read(self, most: int) -> Bytes:
        self._give_back()  # of earlier calls: what this one returns must stay as it is
        start, size = self._at, min(most, self._most(1))
        self._advance(size)
        self._unreturned += size
        return self._memory[start : start + size]

    def fileno(self) -> int:
        return self._theirs

    def close(self) -> None:
        self._memory = memoryview(b"")
        _close_all([self._ours, self._theirs])

    def _most(self, wanted: int) -> int:
        """How many bytes the next copy may take. The peer's count is read if fewer than `wanted` are known of."""
        if self._usable < wanted:
            with contextlib.suppress(BlockingIOError):
                self._usable += os.eventfd_read(self._theirs)
            if self._usable > _SIZE:
                raise ProtocolError("it counts more bytes than the ring holds")
        return min(self._usable, _SIZE - self._at, STEP)

    def _advance(self, count: int) -> None:
        self._at = (self._at + count) % _SIZE
        self._usable -= count

    def _give_back(self) -> None:
        if self._unreturned >= _RETURNED_AT_ONCE:
            os.eventfd_write(self._ours, self._unreturned)
            self._unreturned = 0


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
