"""The store's interface on etcd, with leases that do not run out while etcd is away.

etcd's own leases do run out: a frozen server, or a deposed leader that wakes up, revokes those of healthy members.
So a lease here is two of etcd's. The records hang on a long one, with an *anchor* key. A short one holds only a
*pulse* key, and its owner replaces it when it ends. Any client that sees a pulse stay away while etcd answers deletes
the anchor, which fences the owner, and revokes the long lease.
"""

import contextlib
import math
import random
import time
from dataclasses import dataclass

import anyio

from transport import ProtocolError

from ..base import Put, Record, StoreChanges, Txn
from .client import EtcdClient
from .gateway import Gateway, NoSuchLease

_ANCHOR, _PULSE = "~anchor/", "~pulse/"
_PULSE_SHARE = 0.6  # of a lease; the rest is the owner's time to replace its pulse
_LONG = 600  # seconds: how long the records of a job outlast its last process


@dataclass
class _Held:
    pulse: int
    refreshed: float


class EtcdStore(EtcdClient):
    """A connection to etcd as a job's store."""

    def __init__(self, gateway: Gateway, prefix: str, patience: float) -> None:
        super().__init__(gateway, prefix, patience)
        self._since = time.monotonic()
        self._leased: dict[str, Record] = {}
        self._held: dict[int, _Held] = {}
        self._renewals: dict[int, list[float | None]] = {}
        self._suspects: dict[int, anyio.CancelScope] = {}
        self._overdue: set[int] | None = None

    async def grant(self, seconds: float) -> int:
        lease = await self._grant(_LONG + 2 * seconds)
        while True:
            pulse = await self._grant(seconds * _PULSE_SHARE)
            keys = {f"{_ANCHOR}{lease}": Put(b"%r" % seconds, lease), f"{_PULSE}{lease}": Put(b"", pulse)}
            if await self.commit(Txn({**keys})) or not await self._keep_alive(lease):
                self._held[lease] = _Held(pulse, time.monotonic())
                return lease

    async def renew(self, lease: int) -> float | None:
        """It goes on when the caller gives up, or a slow etcd would never see its last step."""

        async def run() -> None:
            began = time.monotonic()
            result.append(began if await self._renew(lease) else None)
            del self._renewals[lease]
            self._changed.notify()

        if lease not in self._renewals:
            self._start(run)
        result = self._renewals.setdefault(lease, [])
        await self._until(lambda: result)
        return result[0]

    def overdue(self, lease: int) -> bool:
        return lease in (self._overdue or ())

    async def _grant(self, seconds: float) -> int:
        return (await self._call("lease/grant", {"TTL": max(1, math.ceil(seconds - 1e-9))})).ID

    async def _keep_alive(self, lease: int) -> bool:
        return (await self._call("lease/keepalive", {"ID": lease})).TTL > 0

    async def _renew(self, lease: int) -> bool:
        anchor, held = f"{_ANCHOR}{lease}", self._held.get(lease)
        while not (held and await self._keep_alive(held.pulse)):
            if (record := await self._get(anchor)) is None:
                return False
            pulse = await self._grant(_seconds(record.value) * _PULSE_SHARE)
            # Writing the anchor voids an earlier attempt that a frozen node may yet pass on, with a dead pulse.
            keys = {anchor: Put(record.value, lease), f"{_PULSE}{lease}": Put(b"", pulse)}
            if await self.commit(Txn({**keys}, {anchor: record.revision})):
                held = self._held[lease] = _Held(pulse, -math.inf)
                break
        if time.monotonic() - held.refreshed > _LONG / 20:
            if not await self._keep_alive(lease):
                return False
            held.refreshed = time.monotonic()
        return True

    def _deliver(self, changes: StoreChanges) -> None:
        if changes.reset:
            self._leased = {}
        for key, record in changes.records.items():
            if record and record.lease:
                self._leased[key] = record
            else:
                self._leased.pop(key, None)
        records = {key: r for key, r in changes.records.items() if not key.startswith((_ANCHOR, _PULSE))}
        if changes.reset or len(records) < len(changes.records):
            self._suspect()
        if changes.reset or records:
            super()._deliver(StoreChanges(changes.revision, records, changes.reset))

    def _suspect(self) -> None:
        leases = {record.lease for key, record in self._leased.items() if not key.startswith(_PULSE)}
        silent = {lease for lease in leases if f"{_PULSE}{lease}" not in self._leased}
        self._overdue = silent if self._overdue is None else self._overdue & silent
        for lease in self._suspects.keys() - silent:
            self._suspects.pop(lease).cancel()
        for lease in silent - self._suspects.keys():
            self._suspects[lease] = self._tasks.start(self._end, lease)

    async def _end(self, lease: int) -> None:
        anchor, pulse = f"{_ANCHOR}{lease}", f"{_PULSE}{lease}"
        seconds = _seconds(self._leased[anchor].value) if anchor in self._leased else 0.0
        grace = seconds * (1 - _PULSE_SHARE)
        # On a new connection, the owner may be on its way back from the same outage.
        rest = max(grace, self._since + seconds - time.monotonic())
        while rest:
            # The spread lets one client of many do it. A late answer shows that etcd, or this process, stalled.
            rest += random.SystemRandom().uniform(0, grace / 4)
            started = time.monotonic()
            for _ in range(2):
                await anyio.sleep(rest / 2)
                await self._get(pulse)
            rest = grace if time.monotonic() - started > rest + max(grace / 2, 0.25) else 0.0
        if await self.commit(Txn({anchor: None}, {pulse: 0})) is not None:
            with contextlib.suppress(NoSuchLease):
                await self._call("lease/revoke", {"ID": lease})


def _seconds(value: bytes) -> float:
    try:
        return float(value)
    except ValueError:
        raise ProtocolError(f"a lease's record in etcd is malformed: {value[:40]!r}") from None
