"""The store's interface on etcd, with leases that do not run out while etcd is away.

etcd's own leases do run out: a frozen server, or a deposed leader that wakes up, revokes those of healthy members.
So a lease here is two of etcd's. The records hang on a long one, with an *anchor* key. A short one holds only a
*pulse* key, and its owner replaces it when it ends. Any client that sees a pulse stay away while etcd answers deletes
the anchor, which fences the owner, and revokes the long lease.
"""

import math
import random
import time
from collections import deque
from dataclasses import dataclass

import anyio
import httpcore  # noqa: F401  # httpx would import it on the I/O thread

from transport import ProtocolError

from ..base import Put, Record, Store, StoreChanges, Txn
from .client import Client
from .url import Location

_ANCHOR, _PULSE = "~anchor/", "~pulse/"
_PULSE_SHARE = 0.6  # of a lease; the rest is the owner's time to replace its pulse
_LONG = 600  # seconds: how long the records of a job outlast its last process


@dataclass
class _Held:
    pulse: int
    refreshed: float


class EtcdStore(Store):
    """A connection to etcd as a job's store."""

    def __init__(self, client: Client) -> None:
        self.local_host = client.gateway.local_host
        self._client = client
        self._since = time.monotonic()
        self._events: deque[StoreChanges] = deque()
        self._revision = 0
        self._records: dict[str, Record] = {}
        self._held: dict[int, _Held] = {}
        self._renewals: dict[int, list[bool]] = {}
        self._suspects: dict[int, anyio.CancelScope] = {}
        self._overdue: set[int] | None = None
        client.follow(self._deliver)

    @classmethod
    async def connect(cls, location: Location, lease: float) -> "EtcdStore":
        return cls(await Client.connect(location, lease))

    async def grant(self, seconds: float) -> int:
        lease = await self._client.grant(_LONG + math.ceil(2 * seconds))
        while True:
            pulse = await self._new_pulse(seconds)
            keys = {f"{_ANCHOR}{lease}": Put(b"%r" % seconds, lease), f"{_PULSE}{lease}": Put(b"", pulse)}
            if await self._client.commit(Txn({**keys})) or not await self._client.keep_alive(lease):
                self._held[lease] = _Held(pulse, time.monotonic())
                return lease

    async def renew(self, lease: int) -> bool:
        """It goes on when the caller gives up, or a slow etcd would never see its last step."""

        async def run() -> None:
            result.append(await self._renew(lease))
            del self._renewals[lease]
            self._client.changed.notify()

        self._client.check()
        if (running := self._renewals.get(lease)) is None:
            self._renewals[lease] = running = []
            self._client.tasks.start(run)
        result = running
        await self._client.changed.until(lambda: result or self._client.error)
        self._client.check()
        return result[0]

    async def commit(self, txn: Txn) -> int | None:
        return await self._client.commit(txn)

    async def changes(self) -> StoreChanges:
        await self._client.changed.until(lambda: self._events or self._client.error)
        if not self._events:
            self._client.check()
        return self._events.popleft()

    @property
    def backlog(self) -> int:
        return len(self._events)

    async def read_quiet(self) -> dict[str, Record]:
        return await self._client.read_quiet()

    def watch_quiet(self) -> None:
        self._client.follow_quiet(lambda changes: self._queue(StoreChanges(self._revision, changes.records)))

    def overdue(self, lease: int) -> bool:
        return lease in (self._overdue or ())

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _new_pulse(self, seconds: float) -> int:
        return await self._client.grant(max(1, math.ceil(seconds * _PULSE_SHARE - 1e-9)))

    async def _renew(self, lease: int) -> bool:
        client, anchor, held = self._client, f"{_ANCHOR}{lease}", self._held.get(lease)
        while not (held and await client.keep_alive(held.pulse)):
            if (record := await client.get(anchor)) is None:
                return False
            pulse = await self._new_pulse(_seconds(record.value))
            # Writing the anchor voids an earlier attempt that a frozen node may yet pass on, with a dead pulse.
            keys = {anchor: Put(record.value, lease), f"{_PULSE}{lease}": Put(b"", pulse)}
            if await client.commit(Txn({**keys}, {anchor: record.revision})):
                held = self._held[lease] = _Held(pulse, -math.inf)
                break
        if time.monotonic() - held.refreshed > _LONG / 20:
            if not await client.keep_alive(lease):
                return False
            held.refreshed = time.monotonic()
        return True

    def _deliver(self, changes: StoreChanges) -> None:
        if changes.reset:
            self._records = {}
        for key, record in changes.records.items():
            if record and record.lease:
                self._records[key] = record
            else:
                self._records.pop(key, None)
        records = {key: r for key, r in changes.records.items() if not key.startswith((_ANCHOR, _PULSE))}
        if changes.reset or len(records) < len(changes.records):
            self._suspect()
        if changes.reset or records:
            self._queue(StoreChanges(changes.revision, records, changes.reset))

    def _queue(self, changes: StoreChanges) -> None:
        self._revision = changes.revision
        self._events.append(changes)
        self._client.changed.notify()

    def _suspect(self) -> None:
        leases = {record.lease for key, record in self._records.items() if not key.startswith(_PULSE)}
        silent = {lease for lease in leases if f"{_PULSE}{lease}" not in self._records}
        self._overdue = silent if self._overdue is None else self._overdue & silent
        for lease in self._suspects.keys() - silent:
            self._suspects.pop(lease).cancel()
        for lease in silent - self._suspects.keys():
            self._suspects[lease] = self._client.tasks.start(self._end, lease)

    async def _end(self, lease: int) -> None:
        anchor, pulse = f"{_ANCHOR}{lease}", f"{_PULSE}{lease}"
        seconds = _seconds(self._records[anchor].value) if anchor in self._records else 0.0
        grace = seconds * (1 - _PULSE_SHARE)
        # On a new connection, the owner may be on its way back from the same outage.
        rest = max(grace, self._since + seconds - time.monotonic())
        while rest:
            # The spread lets one client of many do it. A late answer shows that etcd, or this process, stalled.
            rest += random.SystemRandom().uniform(0, grace / 4)
            started = time.monotonic()
            for _ in range(2):
                await anyio.sleep(rest / 2)
                await self._client.get(pulse)
            rest = grace if time.monotonic() - started > rest + max(grace / 2, 0.25) else 0.0
        if await self._client.commit(Txn({anchor: None}, {pulse: 0})) is not None:
            await self._client.revoke(lease)


def _seconds(value: bytes) -> float:
    try:
        return float(value)
    except ValueError:
        raise ProtocolError(f"a lease's record in etcd is malformed: {value[:40]!r}") from None
