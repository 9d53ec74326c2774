"""The membership store's interface: leases, compare-and-set and a watch, which is the subset that etcd offers."""

import abc

import msgspec

from transport import PeerLost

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


class StoreChanges(msgspec.Struct, frozen=True):
    """Whole transactions up to `revision`. With `reset`, these are all the keys that there are."""

    revision: int
    records: dict[str, Record | None]
    reset: bool = False


class Store(abc.ABC):
    """One connection to one job's keys, used on the I/O thread by several tasks at once.

    When the store cannot be reached, or has not answered for a lease, every method raises `PeerLost`, and the
    owner opens a new connection. Leases outlive connections, and do not run out while the store is down.
    """

    local_host: str
    """This process's IP address on the route to the store."""

    @abc.abstractmethod
    async def grant(self, seconds: float) -> int:
        """A new lease."""

    @abc.abstractmethod
    async def renew(self, lease: int) -> bool:
        """False if the lease has ended or is unknown."""

    @abc.abstractmethod
    async def commit(self, txn: Txn) -> int | None:
        """None if an expectation failed or a lease has ended.

        Otherwise 0 if nothing changed, or a revision that `changes` is sure to reach unless only quiet keys did.
        """

    @abc.abstractmethod
    async def changes(self) -> StoreChanges:
        """Wait for the next changes. The first ones are a reset, and so may later ones be."""

    @property
    @abc.abstractmethod
    def backlog(self) -> int:
        """How often `changes` would return without waiting."""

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

    @abc.abstractmethod
    async def aclose(self) -> None: ...
