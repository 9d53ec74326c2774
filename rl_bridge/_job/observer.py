"""Reading a job's roster and putting questions to its live members, without joining it."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

import anyio
import msgspec

from resilience._membership import MemberRecord, Session, questions
from resilience._membership.store import is_etcd
from transport import PeerLost, ProtocolError, TransportError
from transport._link import LEASE, check_seconds, job_token
from transport._runtime import IoThread, msgpack, together, within

T = TypeVar("T")
_AT_ONCE = 128  # connections, well within the usual limit of 1024 descriptors


class Observer(Session):
    """Lives on the I/O thread. `timeout` bounds the wait for the store, and for each member."""

    def __init__(self, url: str, token: bytes, timeout: float) -> None:
        super().__init__(url, token, LEASE)
        self.timeout = timeout
        self.silent: set[str] = set()  # those whom `each` has waited for in vain

    async def refresh(self) -> None:
        """Wait for the store, and learn how far every group is."""

        async def work() -> None:
            while not await self.inquire():
                self.check()
                await self.changed.wait(0.1)

        await within(self.timeout, work, self._late)

    async def open(self) -> None:
        await within(self.timeout, super().open, self._late)

    def _late(self) -> str:
        if self.store:
            return f"{self.url} does not answer"
        text = f"cannot reach the job: {self.outage}"
        if is_etcd(self.url):
            return text
        return (
            f"{text}. If the address is right, the process that hosts the coordinator has died, ended or frozen: "
            "under launched(host=True), that is trainer rank 0. `rl-bridge trace DIR` tells which, "
            "if the job ran with RL_BRIDGE_TRACE_DIR=DIR"
        )

    async def ask(self, member: MemberRecord, topic: str, body: bytes = b"", *, work: float = 0.0) -> bytes:
        """Raises `TransportError`. The member has `work` more seconds to answer, as long as it is not silent."""
        limit, lease = self.timeout + work, min(max(self.timeout, 0.05), 3600.0)
        with anyio.move_on_after(limit):
            return await questions.ask(self, member, lease, topic, body)
        raise PeerLost(f"it did not answer within {limit:g} s (frozen, cut off or overloaded)", silent=True)

    async def each(
        self, members: Iterable[MemberRecord], work: Callable[[MemberRecord], Awaitable[T]]
    ) -> tuple[dict[str, T], dict[str, str]]:
        """What `work` returns for each member, and the error for each of the others, both by member id."""
        results: dict[str, T] = {}
        errors: dict[str, str] = {}
        slots = anyio.Semaphore(_AT_ONCE)

        async def ask(member: MemberRecord) -> None:
            try:
                async with slots:
                    results[member.id] = await work(member)
            except TransportError as error:
                errors[member.id] = str(error)
                if isinstance(error, PeerLost) and error.silent:
                    self.silent.add(member.id)

        await together(functools.partial(ask, member) for member in members)
        return results, errors


def decoded(answer: bytes, kind: type[T]) -> T:
    try:
        return msgpack.decode(msgspec.msgpack.Decoder(kind), answer)
    except ValueError as error:
        raise ProtocolError(f"its answer is malformed (another rl-bridge release?): {error}") from None


@contextlib.contextmanager
def observing(url: str, timeout: float) -> Iterator[tuple[IoThread, Observer]]:
    """An open observer, for blocking code: call it through `io.call_blocking`. Its token is RL_BRIDGE_TOKEN."""
    observer = Observer(url, job_token(None), check_seconds("timeout", timeout))
    with IoThread.acquire() as io:
        try:
            io.call_blocking(observer.open)
            yield io, observer
        finally:
            io.call_blocking(observer.aclose, shield=True)
