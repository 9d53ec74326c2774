"""The membership store's interface: leases, compare-and-set and a watch, which is the subset that etcd offers."""

import abc
import copy
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from transport import PeerLost
from transport._runtime import Signal, Tasks

T = TypeVar("T")
QUIET = "+"
"""Keys that start with this reach only those who ask for them. All other keys start with a letter or a digit."""


class StoreFull(PeerLost):
    """The store takes no writes until its operator makes room."""


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A key's value in the store."""

    value: bytes
    created: int  # the revision that made the key
    revision: int  # the revision that last wrote it
    lease: int  # 0 for none


class Put(msgspec.Struct, frozen=True, array_like=True):
    """A value to write under a key."""

    value: bytes
    lease: int = 0  # the key goes when this lease ends


class Txn(msgspec.Struct, frozen=True):
    """Writes that happen together if each key in `expect` is at that revision, where 0 means absent.

    etcd takes at most 128 writes and 128 expectations in one.
    """

    writes: dict[str, Put | None]  # None deletes
    expect: dict[str, int] = {}


class StoreChanges(msgspec.Struct, frozen=True, tag=True):
    """Whole transactions up to `revision`. With `reset`, these are all the keys that there are."""

    revision: int
    records: dict[str, Record | None]
    reset: bool = False


class Store(abc.ABC):
    """One connection to one job's keys, used on the I/O thread by several tasks at once.

    When the store cannot be reached, or has not answered for a lease, every method raises `PeerLost`, and the
    owner opens a new connection. Leases outlive connections, and do not run out while the store is down.
    """

    def __init__(self, name: str, local_host: str) -> None:
        self.local_host = local_host  # this process's IP address on the route to the store
        self._name = name
        self._error: Exception | None = None
        self._changed = Signal()
        self._tasks = Tasks(self._fail)
        self._unread: deque[StoreChanges] = deque()
        self._revision = 0

    @abc.abstractmethod
    async def grant(self, seconds: float) -> int:
        """A new lease."""

    @abc.abstractmethod
    async def renew(self, lease: int) -> float | None:
        """When the request began, from which the lease lasts anew. None if it has ended or is unknown."""

    @abc.abstractmethod
    async def commit(self, txn: Txn) -> int | None:
        """None if an expectation failed or a lease has ended.

        Otherwise 0 if nothing changed, or a revision that `changes` is sure to reach unless only quiet keys did.
        """

    async def changes(self) -> StoreChanges:
        """Wait for the next changes. The first ones are a reset, and so may later ones be."""
        await self._until(lambda: self._unread)
        return self._unread.popleft()

    @property
    def backlog(self) -> int:
        """How often `changes` would return without waiting."""
        return len(self._unread)

    @abc.abstractmethod
    async def read_quiet(self) -> dict[str, Record]:
        """The quiet keys as they are now."""

    @abc.abstractmethod
    def watch_quiet(self) -> None:
        """From now on `changes` brings the quiet keys too, starting with the present ones.

        They come in order among themselves only. They do not move its revision, and a reset is not about them.
        """

    def overdue(self, lease: int) -> bool:
        """Whether the lease had run out before this connection was made, and its owner may yet take it back."""
        return False

    async def aclose(self) -> None:
        # To the tasks that still wait for an answer, this is an outage like any other.
        self._fail(PeerLost(f"the connection to {self._name} was closed by this side"))
        await self._tasks.stop()

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        """A task that ends with the connection, and whose failure ends the connection."""
        if not self._error:
            self._tasks.start(work)

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._tasks.cancel()
        self._changed.notify()

    async def _until(self, condition: Callable[[], T]) -> T:
        while not (value := condition()):
            if self._error:
                raise copy.copy(self._error)
            await self._changed.wait()
        return value

    def _deliver(self, changes: StoreChanges) -> None:
        self._revision = changes.revision
        self._unread.append(changes)
        self._changed.notify()

    def _deliver_quiet(self, changes: StoreChanges) -> None:
        self._unread.append(StoreChanges(self._revision, changes.records))
        self._changed.notify()
