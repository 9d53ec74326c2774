"""Requests to one etcd node, through the JSON form of its v3 API.

gRPC's runtime would bring threads of its own, which do not survive the forks that data loaders make.
"""

import contextlib
import ssl
from collections.abc import AsyncGenerator
from typing import Any, TypeVar

import anyio
import h11
import msgspec
from anyio.abc import ByteStream, SocketStream
from anyio.streams.tls import TLSStream

from transport import AuthError, PeerLost, ProtocolError, TransportError
from transport._link import sockets

T = TypeVar("T")
_MAX_MESSAGE = 256 << 20
_MAX_IDLE = 2
_INVALID, _NOT_FOUND, _DENIED, _UNAUTHENTICATED = 3, 5, 7, 16  # gRPC's status codes


class NoSuchLease(TransportError):
    pass


class _Status(msgspec.Struct):
    code: int = 0
    grpc_code: int = 0
    message: str = ""


class _Envelope(_Status):
    """A stream wraps each message in `result` or `error`. A single answer is bare, and so is its status."""

    result: msgspec.Raw = msgspec.Raw()
    error: _Status | str = ""


class Gateway:
    def __init__(self, address: str, tls: ssl.SSLContext | None) -> None:
        self.name = f"etcd at {address}"
        self.local_host = ""
        self._address, self._tls = address, tls
        self._idle: list[tuple[ByteStream, h11.Connection]] = []
        self._closed = False

    async def call(self, path: str, request: dict[str, Any], kind: type[T]) -> T:
        answers = [answer async for answer in self.stream(path, request, kind)]
        if not answers:
            raise PeerLost(f"lost {self.name}: it ended a request without an answer")
        return answers[0]

    async def stream(self, path: str, request: dict[str, Any], kind: type[T]) -> AsyncGenerator[T, None]:
        stream = None
        try:
            stream, http = self._idle.pop() if self._idle else await self._dial()
            await stream.send(self._request(http, path, msgspec.json.encode(request)))
            status, pending = 0, bytearray()
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(await stream.receive())
                elif isinstance(event, h11.Response):
                    status = event.status_code
                elif isinstance(event, h11.Data):
                    pending += event.data
                    if len(pending) > _MAX_MESSAGE:
                        raise ProtocolError(f"{self.name} sent a message of over {_MAX_MESSAGE} bytes")
                    if b"\n" in event.data:
                        *lines, pending = pending.split(b"\n")
                        for line in filter(None, lines):
                            yield self._decode(status, line, kind)
            if pending or status != 200:
                yield self._decode(status, pending, kind)
            if http.their_state is h11.DONE and len(self._idle) < _MAX_IDLE and not self._closed:
                http.start_next_cycle()
                self._idle.append((stream, http))
                stream = None
        except ssl.SSLError as error:
            if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
                raise PeerLost(f"lost {self.name}: {error}") from None
            raise AuthError(f"TLS with {self.name} failed: {error}; check ca=, cert= and key=") from None
        except OSError as error:
            raise PeerLost(f"cannot reach {self.name}: {error.strerror or error}") from None
        except (anyio.EndOfStream, anyio.BrokenResourceError):
            hint = "" if self._idle or not stream or http.their_http_version else self._hint()
            raise PeerLost(f"lost {self.name}: its connection closed{hint}") from None
        except h11.ProtocolError as error:
            raise PeerLost(f"{self.name} did not answer in HTTP: {error}{self._hint()}") from None
        finally:
            if stream:
                await anyio.aclose_forcefully(stream)

    async def aclose(self) -> None:
        self._closed = True
        while self._idle:
            await anyio.aclose_forcefully(self._idle.pop()[0])

    def _hint(self) -> str:
        remedy = "wants a client certificate, add cert= and key=" if self._tls else "uses TLS, add ?ca=FILE"
        return f" (if it {remedy})"

    async def _dial(self) -> tuple[ByteStream, h11.Connection]:
        host, port = sockets.parse(self._address)
        sock = await sockets._connect(host, port)
        self.local_host = sock.getsockname()[0]
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.callback(sock.close)
            stream: ByteStream = await SocketStream.from_socket(sock)
            cleanup.pop_all()
            cleanup.push_async_callback(anyio.aclose_forcefully, stream)
            if self._tls:
                stream = await TLSStream.wrap(
                    stream, hostname=host, ssl_context=self._tls, standard_compatible=False
                )
            cleanup.pop_all()
        return stream, h11.Connection(h11.CLIENT)

    def _request(self, http: h11.Connection, path: str, body: bytes) -> bytes:
        headers = [
            ("Host", self._address),
            ("Content-Length", str(len(body))),
            ("Grpc-Metadata-Hasleader", "true"),  # a node without a quorum refuses, and ends its watches
        ]
        head = h11.Request(method="POST", target=f"/v3/{path}", headers=headers)
        return b"".join(http.send(event) or b"" for event in (head, h11.Data(body), h11.EndOfMessage()))

    def _decode(self, status: int, line: bytearray, kind: type[T]) -> T:
        with contextlib.suppress(msgspec.MsgspecError):
            envelope = msgspec.json.decode(line, type=_Envelope)
            failure = envelope.error if isinstance(envelope.error, _Status) else envelope
            if code := failure.code or failure.grpc_code:
                raise self._refusal(code, failure.message)
            if status == 200:
                return msgspec.json.decode(envelope.result or line, type=kind, strict=False)
        error = PeerLost if status >= 500 else ProtocolError  # a proxy's way to say that etcd is down
        raise error(
            f"{self.name} answered {status} {bytes(line[:200])!r}; give the client port of etcd 3.4 or later, "
            f"with enable-grpc-gateway on{self._hint()}"
        )

    def _refusal(self, code: int, message: str) -> TransportError:
        if code == _NOT_FOUND and "lease" in message:
            return NoSuchLease(message)
        if code in (_DENIED, _UNAUTHENTICATED) or "user name" in message:
            return AuthError(f"{self.name} refused: {message}; etcd's users and roles are not supported")
        return (ProtocolError if code == _INVALID else PeerLost)(f"{self.name} refused: {message}")
