"""Requests to one etcd node, through the JSON form of its v3 API.

gRPC's runtime would bring threads of its own, which do not survive the forks that data loaders make.
"""

import contextlib
import random
import ssl
from collections.abc import AsyncGenerator
from typing import Any

import anyio
import httpcore  # noqa: F401  # httpx would import it on the I/O thread
import httpx
import msgspec

from transport import AuthError, PeerLost, ProtocolError, TransportError
from transport._runtime import fault_point

from ..base import StoreFull
from .url import Location

_STAGGER = 0.05
_MAX_MESSAGE = 256 << 20
_HEADERS = {"Grpc-Metadata-Hasleader": "true"}  # a node without a quorum refuses, and ends its watches
_INVALID, _NOT_FOUND, _DENIED, _EXHAUSTED, _UNAUTHENTICATED = 3, 5, 7, 8, 16  # gRPC's status codes


class NoSuchLease(TransportError):
    """The lease has ended, or etcd never granted it."""


class Pair(msgspec.Struct):
    """A key as etcd has it."""

    key: bytes
    mod_revision: int
    create_revision: int = 0  # 0 in the event of a deletion
    value: bytes = b""
    lease: int = 0


class _Header(msgspec.Struct):
    revision: int = 0


class _Event(msgspec.Struct):
    kv: Pair


class _Outcome(msgspec.Struct):
    deleted: int = 0


class Answer(msgspec.Struct):
    """To any request, since etcd leaves out each field that is at its default."""

    header: _Header
    kvs: list[Pair] = []  # of a range
    succeeded: bool = False  # of a transaction
    responses: list[dict[str, _Outcome]] = []
    ID: int = 0  # of a lease
    TTL: int = 0
    events: list[_Event] = []  # of a watch
    canceled: bool = False
    compact_revision: int = 0
    cancel_reason: str = ""


class _Status(msgspec.Struct):
    code: int = 0
    grpc_code: int = 0
    message: str = ""


class _Envelope(_Status):
    """A stream wraps each message in `result` or `error`. A single answer is bare, and so is its status."""

    result: msgspec.Raw = msgspec.Raw()
    error: _Status | str = ""


class Gateway:
    """One node's HTTP endpoint, with its failures as this library's errors."""

    def __init__(self, address: str, tls: ssl.SSLContext | None) -> None:
        self.name = f"etcd at {address}"
        self.local_host = ""
        self._url, self._tls = f"{'https' if tls else 'http'}://{address}/v3/", tls
        # Not a client, which would log every request and follow the environment's proxies.
        self._http = httpx.AsyncHTTPTransport(
            verify=tls or False, limits=httpx.Limits(max_keepalive_connections=4)
        )

    async def call(self, path: str, request: dict[str, Any]) -> Answer:
        answers = [answer async for answer in self.stream(path, request)]
        if not answers:
            raise PeerLost(f"lost {self.name}: it ended a request without an answer")
        return answers[0]

    async def stream(self, path: str, request: dict[str, Any]) -> AsyncGenerator[Answer, None]:
        fault_point("etcd.request", path, request)
        post = httpx.Request("POST", self._url + path, headers=_HEADERS, content=msgspec.json.encode(request))
        try:
            async with contextlib.aclosing(await self._http.handle_async_request(post)) as response:
                self.local_host = (
                    self.local_host or response.extensions["network_stream"].get_extra_info("client_addr")[0]
                )
                pending = bytearray()
                async for data in response.aiter_raw():
                    pending += data
                    if len(pending) > _MAX_MESSAGE:
                        raise ProtocolError(f"{self.name} sent a message of over {_MAX_MESSAGE} bytes")
                    if b"\n" in data:
                        *lines, pending = pending.split(b"\n")
                        for line in filter(None, lines):
                            yield self._decode(response.status_code, line)
                if pending or response.status_code != 200:
                    yield self._decode(response.status_code, pending)
        except (httpx.TransportError, ssl.SSLError) as error:
            raise self._failure(error) from None

    async def aclose(self) -> None:
        await self._http.aclose()

    def _failure(self, error: BaseException) -> TransportError:
        cause = error
        while not isinstance(cause, ssl.SSLError) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        # Its other subclasses are a lost connection.
        if type(cause) in (ssl.SSLError, ssl.SSLCertVerificationError):
            return AuthError(f"TLS with {self.name} failed: {cause}; check ca=, cert= and key=")
        if isinstance(error, httpx.ConnectError):
            return PeerLost(f"cannot reach {self.name}: {cause}")
        return PeerLost(
            f"lost {self.name}: {str(error) or 'its connection closed'}{'' if self.local_host else self._hint()}"
        )

    def _hint(self) -> str:
        remedy = "wants a client certificate, add cert= and key=" if self._tls else "uses TLS, add ?ca=FILE"
        return f" (if it {remedy})"

    def _decode(self, status: int, line: bytearray) -> Answer:
        with contextlib.suppress(msgspec.MsgspecError):
            envelope = msgspec.json.decode(line, type=_Envelope)
            failure = envelope.error if isinstance(envelope.error, _Status) else envelope
            if code := failure.code or failure.grpc_code:
                raise self._refusal(code, failure.message)
            if status == 200:
                return msgspec.json.decode(envelope.result or line, type=Answer, strict=False)
        error = PeerLost if status >= 500 else ProtocolError  # a proxy's way to say that etcd is down
        raise error(
            f"{self.name} answered {status} {bytes(line[:200])!r}; give the client port of etcd 3.4 or later, "
            f"with enable-grpc-gateway on{self._hint()}"
        )

    def _refusal(self, code: int, message: str) -> TransportError:
        if code == _NOT_FOUND:
            return NoSuchLease(f"{self.name} refused: {message}")
        # These two need etcd's words, which its own client matches too: a full disk has the code of "too many
        # requests", and a missing user that of a malformed request.
        if code == _EXHAUSTED and "space" in message:
            return StoreFull(
                f"{self.name} is full ({message}): run `etcdctl compact`, `etcdctl defrag` and `etcdctl alarm disarm`, "
                "and start it with --auto-compaction-retention"
            )
        if code in (_DENIED, _UNAUTHENTICATED) or "user name" in message:
            return AuthError(f"{self.name} refused: {message}; etcd's users and roles are not supported")
        return (ProtocolError if code == _INVALID else PeerLost)(f"{self.name} refused: {message}")


async def choose(location: Location, wait: float) -> Gateway:
    """The first node that shows a quorum behind it, so that a frozen one costs no timeout."""
    gateways = [Gateway(node, location.tls) for node in location.nodes]
    random.SystemRandom().shuffle(gateways)
    answered: list[Gateway] = []
    errors: dict[Gateway, TransportError] = {}

    async def ask(gateway: Gateway, delay: float) -> None:
        await anyio.sleep(delay)
        try:
            await gateway.call("kv/range", {"key": location.prefix.encode()})
        except TransportError as error:
            errors[gateway] = error
        else:
            answered.append(gateway)
            group.cancel_scope.cancel()

    try:
        with anyio.move_on_after(wait):
            async with anyio.create_task_group() as group:
                for index, gateway in enumerate(gateways):
                    group.start_soon(ask, gateway, index * _STAGGER)
        if answered:
            gateways.remove(answered[0])
            return answered[0]
    finally:
        for gateway in gateways:
            await gateway.aclose()
    found = [errors.get(g) or PeerLost(f"{g.name} gave no answer within {wait:g} s") for g in gateways]
    kind = next((type(error) for error in found if not isinstance(error, PeerLost)), PeerLost)
    raise kind("; ".join(sorted(map(str, found))))
