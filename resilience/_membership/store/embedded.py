"""The embedded coordinator and its client. It keeps nothing on disk: members restore it after a restart."""

import itertools
import time
from collections import deque
from typing import Annotated

import anyio
import msgspec

from transport._link import LEASE, Connection, Server, wire
from transport._runtime import Signal, Tasks, fault_point

from ..._services import JobService
from .base import QUIET, Record, Store, StoreChanges, Txn
from .table import Table

_TICK = 0.05
_LONGEST_TICK = 0.2
_PACE = 0.0003  # seconds between broadcasts, for each watcher, once they come without a pause
_BURST, _LONGEST_REST = 4, 0.5


class _Grant(msgspec.Struct, tag=True):
    seconds: Annotated[float, msgspec.Meta(gt=0)]


class _Renew(msgspec.Struct, tag=True):
    lease: int


class _Commit(msgspec.Struct, tag=True):
    txn: Txn


class _Read(msgspec.Struct, tag=True):
    """Of the quiet keys."""


class _Watch(msgspec.Struct, tag=True):
    """Of the quiet keys. It has no reply."""


class _Reply(msgspec.Struct, tag=True, omit_defaults=True):
    """Replies come in the order of the requests."""

    value: int | None
    records: dict[str, Record] = {}


class _Quiet(StoreChanges, frozen=True):
    """Changes of the quiet keys."""


_Request = _Grant | _Renew | _Commit | _Read | _Watch
_Answer = _Reply | StoreChanges | _Quiet
_requests: msgspec.msgpack.Decoder[_Request] = msgspec.msgpack.Decoder(_Request)
_answers: msgspec.msgpack.Decoder[_Answer] = msgspec.msgpack.Decoder(_Answer)


class StoreServer:
    """The coordinator: it serves one table of records from memory."""

    def __init__(self, token: bytes) -> None:
        self.server = Server(token, LEASE, {JobService.COORDINATOR: self._serve})
        self._table = Table(time.time_ns() // 1000)
        self._clock = 0.0  # stands still while this process does, so its own stall ends nobody's lease
        self._watchers: set[Connection] = set()
        self._quiet_watchers: set[Connection] = set()
        self._unsent: dict[str, Record | None] = {}
        self._dirty = Signal()
        self._tasks = Tasks()

    async def open(self, address: str) -> None:
        await self.server.open(address)
        self._tasks.start(self._expire)
        self._tasks.start(self._broadcast)

    async def aclose(self) -> None:
        await self._tasks.stop()
        await self.server.aclose()

    async def _serve(self, connection: Connection) -> None:
        table = self._table
        connection.post(table.contents())
        self._watchers.add(connection)
        try:
            while True:
                match await connection.receive(_requests):
                    case _Grant(seconds):
                        connection.post(_Reply(table.grant(seconds, self._clock)))
                    case _Renew(lease):
                        connection.post(_Reply(int(table.renew(lease, self._clock))))
                    case _Commit(txn):
                        connection.post(_Reply(self._note(table.commit(txn))))
                    case _Read():
                        connection.post(_Reply(None, table.quiet()))
                    case _Watch():
                        connection.post(_Quiet(table.revision, {**table.quiet()}))
                        self._quiet_watchers.add(connection)
        finally:
            self._watchers.remove(connection)
            self._quiet_watchers.discard(connection)

    def _note(self, changes: StoreChanges | None) -> int | None:
        """Pass a transaction's changes on to the watchers, and return what `Store.commit` does."""
        if changes is None:
            return None
        quiet = {key: record for key, record in changes.records.items() if key.startswith(QUIET)}
        for watcher in self._quiet_watchers if quiet else ():
            watcher.post(_Quiet(changes.revision, quiet))
        self._unsent |= {key: record for key, record in changes.records.items() if key not in quiet}
        self._dirty.notify()
        return changes.revision if changes.records else 0

    async def _broadcast(self) -> None:
        rested = 0.0
        while True:
            await self._dirty.until(lambda: self._unsent)
            frame = wire.frame(StoreChanges(self._table.revision, self._unsent))
            self._unsent = {}
            for watcher in self._watchers:
                watcher.post_frame(frame)
            # While a large job starts or ends, writes share frames, so that every process has time for its lease.
            now, rest = time.monotonic(), min(len(self._watchers) * _PACE, _LONGEST_REST)
            rested = max(rested, now - _BURST * rest) + rest
            if rested > now + 0.002:
                await anyio.sleep(rested - now)

    async def _expire(self) -> None:
        for last, now in itertools.pairwise(iter(time.monotonic, None)):
            self._clock += min(now - last, _LONGEST_TICK)
            self._note(self._table.expire(self._clock))
            await anyio.sleep(_TICK)


class EmbeddedStore(Store):
    """A connection to the coordinator."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.peer, connection.local_host)
        self._connection = connection
        self._waiting: deque[list[_Reply]] = deque()
        self._start(self._listen)

    @classmethod
    async def connect(cls, address: str, token: bytes, lease: float) -> "EmbeddedStore":
        peer = f"the coordinator at {address}"
        return cls(await Connection.dial(address, JobService.COORDINATOR, token, lease, peer))

    async def grant(self, seconds: float) -> int:
        return (await self._ask(_Grant(seconds))).value or 0

    async def renew(self, lease: int) -> float | None:
        began = time.monotonic()
        return began if (await self._ask(_Renew(lease))).value else None

    async def commit(self, txn: Txn) -> int | None:
        fault_point("store.committing")
        revision = (await self._ask(_Commit(txn))).value
        fault_point("store.committed")
        return revision

    async def read_quiet(self) -> dict[str, Record]:
        return (await self._ask(_Read())).records

    def watch_quiet(self) -> None:
        self._connection.post(_Watch())

    async def aclose(self) -> None:
        await super().aclose()
        await self._connection.aclose()

    async def _ask(self, request: _Request) -> _Reply:
        reply: list[_Reply] = []
        self._connection.post(request)
        self._waiting.append(reply)
        await self._until(lambda: reply)
        return reply[0]

    async def _listen(self) -> None:
        while True:
            match await self._connection.receive(_answers):
                case _Quiet() as changes:
                    self._deliver_quiet(changes)
                case StoreChanges() as changes:
                    self._deliver(changes)
                case reply if self._waiting:
                    self._waiting.popleft().append(reply)
                    self._changed.notify()
