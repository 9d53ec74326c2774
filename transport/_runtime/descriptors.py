"""File descriptors: keeping ours out of forked children, and living within the process's limit.

A child that held our sockets would keep a dead parent's ports open, so that peers would not see the death and
a restart could not bind.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import signal
import weakref
from typing import Protocol, TypeVar

from .errors import OutOfDescriptors

T = TypeVar("T")
# The mark is the signal for asynchronous I/O, which we never turn on. The kernel keeps it with the open file,
# so it follows a socket into a TLS wrapper and a memfd into mmap's duplicate.
_MARK = signal.SIGRTMAX - 3
_MOST = 1 << 16  # some programs loop over every possible descriptor when they start
_EXTRA_SHARE = 8  # of the limit, one part in so many may go to descriptors that only add speed

_kept: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()
_extras: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()
_marked_any = False


class _File(Protocol):
    def fileno(self) -> int: ...


F = TypeVar("F", bound=_File | int)


def own(file: F) -> F:
    """Mark a descriptor as one that a forked child must not hold."""
    global _marked_any
    _marked_any = True
    fcntl.fcntl(file, fcntl.F_SETSIG, _MARK)
    return file


def parents_only(thing: T) -> T:
    """Mark an object that a forked child must never free, since its threads or its memory are not there."""
    _kept[id(thing)] = thing
    return thing


def _after_fork() -> None:
    global _marked_any
    for thing in list(_kept.values()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    _kept.clear()
    _extras.clear()
    if not _marked_any:
        return
    _marked_any = False
    # Replaced rather than closed, so that an inherited object never closes a number that has a new owner.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if fcntl.fcntl(descriptor, fcntl.F_GETSIG) == _MARK:
                os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


os.register_at_fork(after_in_child=_after_fork)


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_limit() -> None:
    """The usual soft limit of 1024 is for programs that call select(), and any process may lift it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST)), hard))


def afford(owner: object, wanted: int) -> int:
    """How many of these extra descriptors `owner` may open. They count until it asks again, or is freed."""
    _extras[owner] = 0
    taken = sum(_extras.get(other(), 0) for other in _extras.keyrefs() if other())
    _extras[owner] = granted = max(0, min(wanted, limit() // _EXTRA_SHARE - taken))
    return granted


def ran_out(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def shortage(who: str, most: int) -> OutOfDescriptors:
    return OutOfDescriptors(
        f"{who} has run out of file descriptors: its limit is {most}. Raise it with `ulimit -n` before it starts"
    )
