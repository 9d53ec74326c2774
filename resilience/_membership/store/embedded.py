"""The embedded coordinator and its client. It keeps nothing on disk: members restore it after a restart."""

import itertools
import time
from collections import deque
from typing import Annotated

import anyio
import msgspec

from transport import PeerLost, TransportError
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


class _Event(msgspec.Struct, tag=True):
    changes: StoreChanges


class _Quiet(msgspec.Struct, tag=True):
    records: dict[str, Record | None]


_Request = _Grant | _Renew | _Commit | _Read | _Watch
_Answer = _Reply | _Event | _Quiet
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
        connection.post(_Event(self._table.contents()))
        self._watchers.add(connection)
        try:
            while True:
                match await connection.receive(_requests):
                    case _Watch():
                        connection.post(_Quiet({**self._table.quiet()}))
                        self._quiet_watchers.add(connection)
                    case _Read():
                        connection.post(_Reply(None, self._table.quiet()))
                    case request:
                        connection.post(_Reply(self._execute(request)))
        finally:
            self._watchers.remove(connection)
            self._quiet_watchers.discard(connection)

    def _execute(self, request: _Grant | _Renew | _Commit) -> int | None:
        if isinstance(request, _Grant):
            return self._table.grant(request.seconds, self._clock)
        if isinstance(request, _Renew):
            return int(self._table.renew(request.lease, self._clock))
        changes = self._table.commit(request.txn)
        self._note(changes)
        if changes is None:
            return None
        return changes.revision if changes.records else 0

    def _note(self, changes: StoreChanges | None) -> None:
        if changes is None:
            return
        quiet = {key: record for key, record in changes.records.items() if key.startswith(QUIET)}
        for watcher in self._quiet_watchers if quiet else ():
            watcher.post(_Quiet(quiet))
        self._unsent |= {key: record for key, record in changes.records.items() if key not in quiet}
        self._dirty.notify()

    async def _broadcast(self) -> None:
        rested = 0.0
        while True:
            await self._dirty.until(lambda: self._unsent)
            frame = wire.frame(_Event(StoreChanges(self._table.revision, self._unsent)))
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
        self.local_host = connection.local_host
        self._connection = connection
        self._waiting: deque[list[_Reply]] = deque()
        self._events: deque[StoreChanges] = deque()
        self._changed = Signal()
        self._revision = 0
        self._ended = False
        self._tasks = Tasks()
        self._tasks.start(self._listen)

    @classmethod
    async def connect(cls, address: str, token: bytes, lease: float) -> "EmbeddedStore":
        peer = f"the coordinator at {address}"
        return cls(await Connection.dial(address, JobService.COORDINATOR, token, lease, peer))

    async def grant(self, seconds: float) -> int:
        return (await self._ask(_Grant(seconds))).value or 0

    async def renew(self, lease: int) -> bool:
        return bool((await self._ask(_Renew(lease))).value)

    async def commit(self, txn: Txn) -> int | None:
        fault_point("store.committing")
        revision = (await self._ask(_Commit(txn))).value
        fault_point("store.committed")
        return revision

    @property
    def backlog(self) -> int:
        return len(self._events)

    async def read_quiet(self) -> dict[str, Record]:
        return (await self._ask(_Read())).records

    def watch_quiet(self) -> None:
        self._connection.post(_Watch())

    async def changes(self) -> StoreChanges:
        await self._changed.until(lambda: self._events or self._ended)
        if not self._events:
            self._connection.check()
        return self._events.popleft()

    async def aclose(self) -> None:
        # To the tasks that still wait for an answer, this is an outage like any other.
        self._connection.fail(PeerLost(f"the connection to {self._connection.peer} was closed by this side"))
        await self._connection.aclose()
        await self._tasks.stop()

    async def _ask(self, request: _Request) -> _Reply:
        reply: list[_Reply] = []
        self._connection.post(request)
        self._waiting.append(reply)
        await self._changed.until(lambda: reply or self._ended)
        if not reply:
            self._connection.check()
        return reply[0]

    async def _listen(self) -> None:
        try:
            while True:
                answer = await self._connection.receive(_answers)
                if isinstance(answer, _Event):
                    self._events.append(answer.changes)
                    self._revision = answer.changes.revision
                elif isinstance(answer, _Quiet):
                    self._events.append(StoreChanges(self._revision, answer.records))
                elif self._waiting:
                    self._waiting.popleft().append(answer)
                self._changed.notify()
        except TransportError:
            pass  # the connection keeps the reason
        finally:
            self._ended = True
            self._changed.notify()
