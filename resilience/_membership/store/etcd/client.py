"""One job's keys on one node of a cluster. Any failure ends the client, and the next one picks a node anew."""

import contextlib
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import msgspec

from transport import PeerLost, TransportError
from transport._runtime import Signal, Tasks

from ..base import QUIET, Record, StoreChanges, Txn
from .gateway import Gateway, NoSuchLease
from .url import Location

T = TypeVar("T")
_STAGGER = 0.05


class _Header(msgspec.Struct):
    revision: int = 0


class _Pair(msgspec.Struct):
    key: bytes
    mod_revision: int
    create_revision: int = 0  # 0 in the event of a deletion
    value: bytes = b""
    lease: int = 0


class _Range(msgspec.Struct):
    header: _Header
    kvs: list[_Pair] = []


class _Event(msgspec.Struct):
    kv: _Pair


class _Watched(msgspec.Struct):
    events: list[_Event] = []
    canceled: bool = False
    compact_revision: int = 0
    cancel_reason: str = ""


class _Deleted(msgspec.Struct):
    deleted: int = 0


class _Outcome(msgspec.Struct):
    response_delete_range: _Deleted | None = None


class _Committed(msgspec.Struct):
    header: _Header
    succeeded: bool = False
    responses: list[_Outcome] = []


class _Lease(msgspec.Struct):
    ID: int = 0
    TTL: int = 0


class Client:
    """Requests and watches for one job's keys, on one etcd node."""

    def __init__(self, gateway: Gateway, prefix: str, patience: float) -> None:
        self.gateway = gateway
        self.error: Exception | None = None
        self.changed = Signal()
        self.tasks = Tasks(self._fail)
        self._prefix, self._patience = prefix.encode(), patience
        between = self._key(chr(ord(QUIET) + 1))
        self._quiet = {"key": self._key(QUIET), "range_end": between}
        self._others = {"key": between, "range_end": self._prefix[:-1] + b"0"}  # "0" follows "/"
        self._heard = time.monotonic()

    @classmethod
    async def connect(cls, location: Location, lease: float) -> "Client":
        """Take the first node that shows a quorum behind it, so that a frozen one costs no timeout."""
        gateways = [Gateway(node, location.tls) for node in location.nodes]
        random.SystemRandom().shuffle(gateways)
        # With other nodes to go to, give up on this one while the lease can still be saved.
        patience = max(lease if len(gateways) == 1 else 0.4 * lease, 0.4)
        answered: list[Gateway] = []
        errors: dict[Gateway, TransportError] = {}

        async def ask(gateway: Gateway, delay: float) -> None:
            await anyio.sleep(delay)
            try:
                await gateway.call("kv/range", {"key": location.prefix.encode()}, _Range)
            except TransportError as error:
                errors[gateway] = error
            else:
                answered.append(gateway)
                group.cancel_scope.cancel()

        chosen = None
        try:
            with anyio.move_on_after(wait := max(lease, 1.0)):
                async with anyio.create_task_group() as group:
                    for index, gateway in enumerate(gateways):
                        group.start_soon(ask, gateway, index * _STAGGER)
            if answered:
                return cls(chosen := answered[0], location.prefix, patience)
        finally:
            for gateway in gateways:
                if gateway is not chosen:
                    await gateway.aclose()
        found = [errors.get(g) or PeerLost(f"{g.name} gave no answer within {wait:g} s") for g in gateways]
        kind = next((type(error) for error in found if not isinstance(error, PeerLost)), PeerLost)
        raise kind("; ".join(sorted(map(str, found))))

    def check(self) -> None:
        if self.error:
            raise self.error.with_traceback(None)

    def follow(self, deliver: Callable[[StoreChanges], None]) -> None:
        self.tasks.start(self._watch, self._others, deliver)
        self.tasks.start(self._ping)

    def follow_quiet(self, deliver: Callable[[StoreChanges], None]) -> None:
        if not self.error:
            self.tasks.start(self._watch, self._quiet, deliver)

    async def read_quiet(self) -> dict[str, Record]:
        records = self._records((await self._call("kv/range", self._quiet, _Range)).kvs)
        return {key: record for key, record in records.items() if record}

    async def get(self, key: str) -> Record | None:
        return self._records((await self._call("kv/range", {"key": self._key(key)}, _Range)).kvs).get(key)

    async def commit(self, txn: Txn) -> int | None:
        compare = [
            {"key": self._key(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}
            for key, revision in txn.expect.items()
        ]
        writes = [
            {"request_put": {"key": self._key(key), "value": put.value, "lease": put.lease}}
            if put
            else {"request_delete_range": {"key": self._key(key)}}
            for key, put in txn.writes.items()
        ]
        try:
            done = await self._call("kv/txn", {"compare": compare, "success": writes}, _Committed)
        except NoSuchLease:
            return None
        if not done.succeeded:
            return None
        deletions = (outcome.response_delete_range for outcome in done.responses)
        return (
            done.header.revision if any(txn.writes.values()) or any(d and d.deleted for d in deletions) else 0
        )

    async def grant(self, seconds: int) -> int:
        return (await self._call("lease/grant", {"TTL": seconds}, _Lease)).ID

    async def keep_alive(self, lease: int) -> bool:
        return (await self._call("lease/keepalive", {"ID": lease}, _Lease)).TTL > 0

    async def revoke(self, lease: int) -> None:
        with contextlib.suppress(NoSuchLease):
            await self._call("lease/revoke", {"ID": lease}, _Lease)

    async def aclose(self) -> None:
        self._fail(PeerLost(f"the connection to {self.gateway.name} was closed by this side"))
        await self.tasks.stop()
        await self.gateway.aclose()

    def _key(self, key: str) -> bytes:
        return self._prefix + key.encode()

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.tasks.cancel()
        self.changed.notify()

    async def _call(self, path: str, request: dict[str, Any], kind: type[T]) -> T:
        """The request is the client's own task: it ends with the client, and has a deadline whoever waits."""
        outcome: list[T | TransportError] = []

        async def run() -> None:
            with anyio.move_on_after(self._patience):
                try:
                    outcome.append(await self.gateway.call(path, request, kind))
                except PeerLost:
                    raise
                except TransportError as error:
                    outcome.append(error)
                self._heard = time.monotonic()
                return self.changed.notify()
            raise PeerLost(f"lost {self.gateway.name}: it gave no answer within {self._patience:g} s")

        self.check()
        self.tasks.start(run)
        while not outcome:
            self.check()
            await self.changed.wait()
        if isinstance(answer := outcome[0], TransportError):
            raise answer
        return answer

    async def _ping(self) -> None:
        """A silent watch looks like a quiet one. A member's renewals leave this nothing to do."""
        while True:
            if (rest := self._heard + self._patience * 0.75 - time.monotonic()) > 0:
                await anyio.sleep(rest)
            else:
                await self.get("")

    async def _watch(self, keys: dict[str, bytes], deliver: Callable[[StoreChanges], None]) -> None:
        while True:
            contents = await self._call("kv/range", keys, _Range)
            deliver(StoreChanges(contents.header.revision, self._records(contents.kvs), reset=True))
            request = {"create_request": keys | {"start_revision": contents.header.revision + 1}}
            async with contextlib.aclosing(self.gateway.stream("watch", request, _Watched)) as stream:
                async for message in stream:
                    if message.compact_revision:
                        break  # the history that it needs is gone, so start again from the present
                    if message.canceled:
                        raise PeerLost(f"{self.gateway.name} ended the watch: {message.cancel_reason}")
                    if pairs := [event.kv for event in message.events]:
                        deliver(StoreChanges(pairs[-1].mod_revision, self._records(pairs)))
                else:
                    raise PeerLost(f"{self.gateway.name} ended the watch")

    def _records(self, pairs: list[_Pair]) -> dict[str, Record | None]:
        return {
            pair.key.removeprefix(self._prefix).decode(errors="replace"): (
                Record(pair.value, pair.create_revision, pair.mod_revision, pair.lease)
                if pair.create_revision
                else None
            )
            for pair in pairs
        }
