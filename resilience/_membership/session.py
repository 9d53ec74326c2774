"""A connection to the store that comes back by itself, and the roster that it keeps current."""

import contextlib
import ipaddress
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import anyio

from transport import PeerLost, TransportError
from transport._link import Connection, Link, Settings, parse
from transport._runtime import Signal, Tasks

from .._services import JobService
from . import store as _store
from . import transactions
from .departures import SILENT, Reason
from .records import MemberRecord
from .roster import Roster
from .store import QUIET, Record, Store, StoreFull, Txn
from .transactions import BATCH

log = logging.getLogger("resilience")
_RETRY, _LONGEST_RETRY = 0.05, 0.5
_STEADY = 1.0  # seconds that a connection must last for the next retry to be quick
BARRED_SECONDS = 3600.0  # for which the store remembers an exclusion


def _host_id() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{boot}-{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


class Session:
    """A process's connection to a job: its store, its roster, and the way to dial its members.

    It lives on the I/O thread. While the store is away the roster stands still, so nobody is dropped for that.
    """

    def __init__(self, url: str, token: bytes, lease: float) -> None:
        _store.check_url(url)
        self.url, self.token, self.lease = url, token, lease
        self.host = _host_id()
        self.roster = Roster()
        self.store: Store | None = None
        self._outage = f"no answer from {url}"
        self.error: Exception | None = None  # final
        self.changed = Signal()
        self.on_change: Callable[[], None] = lambda: None
        self.tasks = Tasks(self.fail)

    @property
    def outage(self) -> str:
        """Why the store is away, or why this process cannot join yet."""
        return self._outage

    async def open(self) -> None:
        self.tasks.start(self._run)
        await self.changed.until(lambda: self.store or self.error)
        self.check()

    def check(self) -> None:
        if self.error:
            raise self.error.with_traceback(None)

    def fail(self, error: Exception) -> None:
        if not self.error:
            self.error = error
            self.tasks.cancel()
            self.notify()

    def notify(self) -> None:
        self.on_change()
        self.changed.notify()

    def reaches(self, member: MemberRecord) -> bool:
        """False for a loopback address on another host, which here would be somebody else's port."""
        return member.host == self.host or not ipaddress.ip_address(parse(member.address)[0]).is_loopback

    async def dial(
        self, member: MemberRecord | str, service: JobService, lease: float | None = None
    ) -> Connection:
        """A control connection to a member, given by its record or its id. Raises `PeerLost` if it is gone."""
        peer = self.locate(member)
        return await Connection.dial(peer.address, service, self.token, lease or self.lease, peer.label)

    async def link(
        self, member: MemberRecord | str, service: JobService, settings: Settings, *, sending: bool = False
    ) -> Link:
        """As `dial`, with a backend that moves bytes from the member, or with `sending` to it."""
        peer = self.locate(member)
        return await Link.dial(peer.address, service, settings, peer.label, sending=sending)

    def locate(self, member: MemberRecord | str) -> MemberRecord:
        if isinstance(member, str):
            if member not in self.roster.members:
                raise PeerLost(self.roster.fate(member))
            member = self.roster.members[member]
        if not self.reaches(member):
            raise PeerLost(f"{member.label} listens on loopback on another host; give it address=")
        return member

    async def write(self, decide: Callable[[], Txn | None]) -> None:
        """Commit what `decide` returns, deciding again after each conflict or outage, and see it in the roster."""
        while True:
            store = await self.changed.until(lambda: self.store or self.error)
            if isinstance(store, Exception):
                raise store.with_traceback(None)
            if (txn := decide()) is None or await self.attempt(store, txn):
                return

    async def expel(self, members: Sequence[str], reason: Reason) -> None:
        for at in range(0, len(members), BATCH):
            await self.write(lambda: transactions.expel(self.roster, members[at : at + BATCH], reason))  # noqa: B023

    async def try_to_expel(self, members: Iterable[str], reason: Reason, *, bar: bool = False) -> None:
        """One attempt, for some of these. With `bar`, even one that is frozen and misses the news stays out."""
        with contextlib.suppress(PeerLost):
            if store := self.store:
                lease = await store.grant(BARRED_SECONDS) if bar else 0
                live = [member for member in members if member in self.roster.members][: BATCH // 2]
                if txn := transactions.expel(self.roster, live, reason, barred_under=lease):
                    await self.attempt(store, txn)

    async def attempt(self, store: Store, txn: Txn) -> bool:
        """Try one transaction. Either way, the roster has moved on when this returns."""
        seen = self.roster.revision
        try:
            revision = await store.commit(txn)
        except PeerLost:
            await anyio.sleep(_RETRY)
            return False
        if revision and all(key.startswith(QUIET) for key in txn.writes):  # no watch will bring them back
            self._learn(
                store, {k: Record(p.value, revision, revision, p.lease) for k, p in txn.writes.items() if p}
            )
            return True
        due = seen + 1 if revision is None else revision
        await self.changed.until(lambda: self.roster.revision >= due or self.store is not store or self.error)
        return revision is not None

    async def inquire(self) -> bool:
        """Bring every group's progress up to date, ahead of the summary. False if the store is away."""
        if (store := self.store) is None:
            return False
        try:
            self._learn(store, await store.read_quiet())
        except PeerLost:
            return False
        return self.store is store

    def _learn(self, store: Store, quiet: dict[str, Record]) -> None:
        if self.store is store:
            self.roster.learn(quiet)
            self.heard(quiet)
            self.notify()

    async def aclose(self) -> None:
        await self.tasks.stop()

    async def enter(self, store: Store, roster: Roster) -> None:
        """Called on each new connection, before its roster replaces the present one."""

    def heard(self, keys: Iterable[str] | None) -> None:
        """Called once these keys have changed in the roster, and with None when there is a new roster."""

    def doubtful(self) -> bool:
        """Whether the connection should be made anew."""
        return False

    def lost_store(self, error: PeerLost) -> None:
        """Called when a connection has ended."""

    async def _run(self) -> None:
        delay, opened = _RETRY / 5, False
        while True:
            try:
                store = await _store.connect(self.url, self.token, self.lease)
            except TransportError as error:
                if not (opened or isinstance(error, PeerLost)):
                    raise
                self._outage = str(error)
                delay = await self._back_off(delay)
                continue
            since = time.monotonic()
            try:
                roster = Roster()
                # Those who are still there take themselves off this list, and the others keep their names.
                absent = {i: member.departed(SILENT) for i, member in self.roster.members.items()}
                roster.departed = self.roster.departed | absent
                roster.apply(await store.changes())
                await self.enter(store, roster)
                self.roster, self.store = roster, store
                self.heard(None)
                opened = True
                while not self.doubtful():
                    if not store.backlog:  # so a process that falls behind has less to do, not more
                        self.notify()
                    roster.apply(changes := await store.changes())
                    self.heard(None if changes.reset else changes.records)
            except PeerLost as error:
                if isinstance(error, StoreFull) and not opened:
                    raise
                if str(error) != self._outage or time.monotonic() - since > _STEADY:
                    log.warning("%s; going on without it until it is back", error)
                self._outage = str(error)
                self.lost_store(error)
            except Exception as error:
                return self.fail(error)  # now, since callers would go on while the connection closes
            finally:
                self.store = None
                self.changed.notify()
                with anyio.CancelScope(shield=True):
                    await store.aclose()
            # A store that takes connections and then refuses writes is retried like one that is down.
            delay = await self._back_off(_RETRY / 5 if time.monotonic() - since > _STEADY else delay)

    async def _back_off(self, delay: float) -> float:
        await anyio.sleep(delay)
        return min(2 * delay, self.lease / 8, _LONGEST_RETRY)
