"""A `torch.distributed` store kept among the job's records, so it opens no port and no rank hosts it."""

import datetime
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, TypeVar

from torch._C._distributed_c10d import Store

from transport._runtime import Lock, current, fault_point, within

from .._errors import GroupChanged
from .member import Membership, new_id
from .records import MEETING
from .store import Put, Record, Txn

T = TypeVar("T")


class MeetingStore(Store):
    """Made on the I/O thread. Its keys last as long as the view. `ended` says why it may not be used any more."""

    def __init__(
        self, membership: Membership, view_id: str, ended: Callable[[], str | None], scope: str = ""
    ) -> None:
        super().__init__()
        self._membership, self._ended, self._io = membership, ended, current()
        self._prefix, self._receipt = (
            f"{MEETING}{view_id}/key/{scope}",
            f"{MEETING}{view_id}/receipt/{scope}{new_id()}",
        )
        self._turn = Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._change(key, lambda _: _bytes(value))

    def get(self, key: str) -> bytes:
        # Read in the step that finds it: the keys go with their view, and Gloo crashes on an empty address.
        found = self._run(
            lambda: self._membership.changed.until(lambda: self._alive() and self._record(key)), None, [key]
        )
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
        return all(self._read(key) is not None for key in keys)

    def num_keys(self) -> int:
        return sum(key.startswith(self._prefix) for key in list(self._membership.roster.records))

    deleteKey, getNumKeys = delete_key, num_keys  # the names under which C++ looks for them

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        self._run(
            lambda: self._membership.changed.until(lambda: self._alive() and self.check(keys)), timeout, keys
        )

    def clone(self) -> "MeetingStore":
        return self

    def _read(self, key: str) -> bytes | None:
        return record.value if (record := self._record(key)) else None

    def _record(self, key: str) -> Record | None:
        return self._membership.roster.records.get(self._prefix + key)

    def _alive(self) -> Literal[True]:
        if reason := self._ended():
            raise GroupChanged(reason)
        return True

    def _change(self, key: str, new: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Replace the value exactly once, and return the old one."""
        full, olds = self._prefix + key, dict[bytes, bytes | None]()
        landed = b""

        def decide() -> Txn | None:
            nonlocal landed
            self._alive()
            roster = self._membership.roster
            # An attempt whose answer was lost may have landed, and then it has left its receipt.
            if (receipt := roster.records.get(self._receipt)) and receipt.value in olds:
                landed = receipt.value
                return None
            landed = new_id().encode()
            olds[landed] = old = self._read(key)
            value = new(old)
            writes = {full: None if value is None else Put(value), self._receipt: Put(landed)}
            return Txn(writes, {name: roster.revision_of(name) for name in writes})

        async def change() -> None:
            async with self._turn:
                await self._membership.write(decide)

        self._run(change, None, [key])
        return olds[landed]

    def _run(
        self, work: Callable[[], Awaitable[T]], timeout: datetime.timedelta | None, keys: Sequence[str]
    ) -> T:
        self._alive()
        seconds = (timeout or self.timeout).total_seconds() or None  # type: ignore[attr-defined]
        return self._io.call_blocking(
            lambda: within(seconds, work, lambda: f"the group's store lacks {list(keys)}")
        )


async def sweep(membership: Membership, view_id: str, scope: str) -> None:
    """Delete what the view's stores have written outside `scope`, for a view that outlasts many scopes."""
    prefix = f"{MEETING}{view_id}/"
    kept = f"{prefix}key/{scope}", f"{prefix}receipt/{scope}"

    def decide() -> Txn | None:
        roster = membership.roster
        litter = [key for key in roster.records if key.startswith(prefix) and not key.startswith(kept)][:32]
        return (
            Txn(dict.fromkeys(litter), {key: roster.revision_of(key) for key in litter}) if litter else None
        )

    while decide():
        await membership.write(decide)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
