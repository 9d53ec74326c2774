"""A pipe in shared memory: a ring of bytes, and two eventfds that count those written and those read.

The counts pass through the kernel, so neither end needs a memory barrier or a lock.
"""

import contextlib
import mmap
import os
import select
from collections.abc import Iterator, Sequence

from .._runtime import ProtocolError, descriptors, memfd
from ._pipe import STEP, Bytes, Pipe

_SIZE = 4 << 20
_RETURNED_AT_ONCE = _SIZE // 8


def new_descriptors() -> Iterator[int]:
    """The memory, and the counts of bytes written and read. The sending end makes them for both."""
    yield memfd(_SIZE)
    for _ in range(2):
        yield descriptors.own(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))


class Ring(Pipe):
    """Either end of a ring. Once made, it owns the two counts."""

    fallible = False
    event = select.POLLIN

    def __init__(self, memory: int, written: int, read: int, *, sending: bool) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if sending else 0)
        mapping = mmap.mmap(memory, _SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE, protection)
        descriptors.parents_only(mapping).madvise(mmap.MADV_DONTFORK)
        self._ours, self._theirs = (written, read) if sending else (read, written)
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
        os.close(self._ours)
        os.close(self._theirs)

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
