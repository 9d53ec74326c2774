"""The embedded coordinator's state, without I/O."""

from dataclasses import dataclass

from .base import QUIET, Record, StoreChanges, Txn


@dataclass
class _Lease:
    seconds: float
    ends: float


class Table:
    """The coordinator's keys, leases and revisions, without I/O."""

    def __init__(self, first_revision: int) -> None:
        """A restarted coordinator must start above the revisions and lease ids of the one before it."""
        self.revision = self._last_lease = first_revision
        self._records: dict[str, Record] = {}
        self._leases: dict[int, _Lease] = {}

    def contents(self) -> StoreChanges:
        records = {key: record for key, record in self._records.items() if not key.startswith(QUIET)}
        return StoreChanges(self.revision, {**records}, reset=True)

    def quiet(self) -> dict[str, Record]:
        return {key: record for key, record in self._records.items() if key.startswith(QUIET)}

    def grant(self, seconds: float, now: float) -> int:
        self._last_lease += 1
        self._leases[self._last_lease] = _Lease(seconds, now + seconds)
        return self._last_lease

    def renew(self, lease_id: int, now: float) -> bool:
        if lease := self._leases.get(lease_id):
            lease.ends = now + lease.seconds
        return lease is not None

    def commit(self, txn: Txn) -> StoreChanges | None:
        for key, revision in txn.expect.items():
            if (self._records[key].revision if key in self._records else 0) != revision:
                return None
        if any(put and put.lease and put.lease not in self._leases for put in txn.writes.values()):
            return None
        writes = {key: put for key, put in txn.writes.items() if put or key in self._records}
        self.revision += bool(writes)
        for key, put in writes.items():
            old = self._records.pop(key, None)
            if put:
                created = old.created if old else self.revision
                self._records[key] = Record(put.value, created, self.revision, put.lease)
        return StoreChanges(self.revision, {key: self._records.get(key) for key in writes})

    def expire(self, now: float) -> StoreChanges | None:
        ended = {lease_id for lease_id, lease in self._leases.items() if lease.ends <= now}
        for lease_id in ended:
            del self._leases[lease_id]
        keys = sorted(key for key, record in self._records.items() if record.lease in ended) if ended else []
        return self.commit(Txn(dict.fromkeys(keys))) if keys else None
