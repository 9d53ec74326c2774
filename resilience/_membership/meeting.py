"""A `torch.distributed` store kept among the job's records, so it opens no port and no rank hosts it."""

import datetime
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from torch._C._distributed_c10d import Store

from transport._runtime import Lock, current, fault_point, within

from .._errors import GroupChanged
from .member import Membership, new_id
from .records import MEETING
from .store import Put, Record, Txn

T = TypeVar("T")


class MeetingStore(Store):
    """A store for one view's process groups. Made on the I/O thread. `ended` says why it may not be used now."""

    def __init__(
        self, membership: Membership, view_id: str, ended: Callable[[], str | None], scope: str = ""
    ) -> None:
        super().__init__()
        self._membership, self._ended, self._io = membership, ended, current()
        self._prefix = f"{MEETING}{view_id}/key/{scope}"
        self._receipt = f"{MEETING}{view_id}/receipt/{scope}{new_id()}"
        self._turn = Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._change(key, lambda _: _bytes(value))

    def get(self, key: str) -> bytes:
        # Read in the step that finds it: the keys go with their view, and Gloo crashes on an empty address.
        (found,) = self._await([key])
        fault_point("meeting.key_found")
        return found.value

    def add(self, key: str, value: int) -> int:
        return int(self._change(key, lambda old: b"%d" % (int(old or 0) + value)) or 0) + value

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        def swap(old: bytes | None) -> bytes | None:
            return _bytes(desired) if (old or b"") == _bytes(expected) else old

        new = swap(self._change(key, swap))
        return _bytes(expected) if new is None else new

    def delete_key(self, key: str) -> bool:
        return self._change(key, lambda _: None) is not None

    def check(self, keys: Sequence[str]) -> bool:
        return all(map(self._record, keys))

    def num_keys(self) -> int:
        return sum(key.startswith(self._prefix) for key in list(self._membership.roster.records))

    deleteKey, getNumKeys = delete_key, num_keys  # the names under which C++ looks for them

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        self._await(keys, timeout)

    def clone(self) -> "MeetingStore":
        return self

    def _record(self, key: str) -> Record | None:
        return self._membership.roster.records.get(self._prefix + key)

    def _check_alive(self) -> None:
        if reason := self._ended():
            raise GroupChanged(reason)

    def _await(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> list[Record]:
        async def arrival() -> list[Record]:
            while True:
                self._check_alive()
                if len(found := [record for key in keys if (record := self._record(key))]) == len(keys):
                    return found
                await self._membership.changed.wait()

        return self._run(arrival, timeout, keys)

    def _change(self, key: str, new: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Replace the value exactly once, and return the old one."""
        full, olds = self._prefix + key, dict[bytes, bytes | None]()
        landed = b""

        def decide() -> Txn | None:
            nonlocal landed
            self._check_alive()
            roster = self._membership.roster
            # An attempt whose answer was lost may have landed, and then it has left its receipt.
            if (receipt := roster.records.get(self._receipt)) and receipt.value in olds:
                landed = receipt.value
                return None
            landed = new_id().encode()
            olds[landed] = old = record.value if (record := self._record(key)) else None
            value = new(old)
            writes = {full: None if value is None else Put(value), self._receipt: Put(landed)}
            return Txn(writes, roster.revisions(writes))

        async def change() -> None:
            async with self._turn:
                await self._membership.write(decide)

        self._run(change, None, [key])
        return olds[landed]

    def _run(
        self, work: Callable[[], Awaitable[T]], timeout: datetime.timedelta | None, keys: Sequence[str]
    ) -> T:
        self._check_alive()
        seconds = (timeout or self.timeout).total_seconds() or None  # type: ignore[attr-defined]
        return self._io.call_blocking(
            lambda: within(seconds, work, lambda: f"the group's store lacks {list(keys)}")
        )


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
