"""One job's keys on one node of a cluster. Any failure ends the client, and the next one picks a node anew."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, Self

import anyio

from transport import PeerLost, TransportError

from ..base import QUIET, Record, Store, StoreChanges, Txn
from .gateway import Answer, Gateway, NoSuchLease, Pair, choose
from .url import Location

_QUIET_WATCH = 3  # times the patience with a request


class EtcdClient(Store):
    """All of a store on etcd but its leases: transactions and watches."""

    def __init__(self, gateway: Gateway, prefix: str, patience: float) -> None:
        super().__init__(gateway.name, gateway.local_host)
        self._gateway, self._prefix, self._patience = gateway, prefix.encode(), patience
        between = self._key(chr(ord(QUIET) + 1))
        self._quiet = {"key": self._key(QUIET), "range_end": between}
        others = {"key": between, "range_end": self._prefix[:-1] + b"0"}  # "0" follows "/"
        self._heard = time.monotonic()
        self._start(lambda: self._watch(others, self._deliver))
        self._start(self._ping)

    @classmethod
    async def connect(cls, location: Location, lease: float) -> Self:
        # With other nodes to go to, give up on this one while the lease can still be saved.
        patience = max(lease if len(location.nodes) == 1 else 0.4 * lease, 0.4)
        return cls(await choose(location, max(lease, 1.0)), location.prefix, patience)

    def watch_quiet(self) -> None:
        self._start(lambda: self._watch(self._quiet, self._deliver_quiet))

    async def read_quiet(self) -> dict[str, Record]:
        records = self._records((await self._call("kv/range", self._quiet)).kvs)
        return {key: record for key, record in records.items() if record}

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
            done = await self._call("kv/txn", {"compare": compare, "success": writes})
        except NoSuchLease:
            return None
        if not done.succeeded:
            return None
        deleted = any(outcome.deleted for response in done.responses for outcome in response.values())
        return done.header.revision if deleted or any(txn.writes.values()) else 0

    async def aclose(self) -> None:
        await super().aclose()
        await self._gateway.aclose()

    def _key(self, key: str) -> bytes:
        return self._prefix + key.encode()

    async def _get(self, key: str) -> Record | None:
        return self._records((await self._call("kv/range", {"key": self._key(key)})).kvs).get(key)

    async def _call(self, path: str, request: dict[str, Any]) -> Answer:
        """The request is the client's own task: it ends with the client, and has a deadline whoever waits."""
        outcome: list[Answer | TransportError] = []

        async def run() -> None:
            with anyio.move_on_after(self._patience):
                try:
                    outcome.append(await self._gateway.call(path, request))
                except PeerLost:
                    raise
                except TransportError as error:
                    outcome.append(error)
                self._heard = time.monotonic()
                return self._changed.notify()
            raise PeerLost(f"lost {self._name}: it gave no answer within {self._patience:g} s")

        self._start(run)
        await self._until(lambda: outcome)
        if isinstance(answer := outcome[0], TransportError):
            raise answer
        return answer

    async def _ping(self) -> None:
        """Notices a frozen node, whose watch is only quiet. A member's renewals leave this nothing to do."""
        while True:
            if (rest := self._heard + self._patience * 0.75 - time.monotonic()) > 0:
                await anyio.sleep(rest)
            else:
                await self._get("")

    async def _watch(self, keys: dict[str, bytes], deliver: Callable[[StoreChanges], None]) -> None:
        while True:
            contents = await self._call("kv/range", keys)
            seen: int | None = contents.header.revision
            deliver(StoreChanges(contents.header.revision, self._records(contents.kvs), reset=True))
            while seen is not None:
                seen = await self._follow(keys, seen, deliver)

    async def _follow(
        self, keys: dict[str, bytes], seen: int, deliver: Callable[[StoreChanges], None]
    ) -> int | None:
        """Deliver what comes after a revision, and return the last one, or None if that history is gone.

        A stream that has died unnoticed looks like a quiet one, so a quiet one is given up.
        """
        request = {"create_request": keys | {"start_revision": seen + 1}}
        with anyio.move_on_after(_QUIET_WATCH * self._patience) as quiet:
            async with contextlib.aclosing(self._gateway.stream("watch", request)) as stream:
                async for message in stream:
                    if message.compact_revision:
                        return None
                    if message.canceled:
                        raise PeerLost(f"{self._name} ended the watch: {message.cancel_reason}")
                    if pairs := [event.kv for event in message.events]:
                        seen = pairs[-1].mod_revision
                        deliver(StoreChanges(seen, self._records(pairs)))
                        quiet.deadline = anyio.current_time() + _QUIET_WATCH * self._patience
            raise PeerLost(f"{self._name} ended the watch")
        return seen

    def _records(self, pairs: list[Pair]) -> dict[str, Record | None]:
        return {
            pair.key.removeprefix(self._prefix).decode(errors="replace"): (
                Record(pair.value, pair.create_revision, pair.mod_revision, pair.lease)
                if pair.create_revision
                else None
            )
            for pair in pairs
        }
