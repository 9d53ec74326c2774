"""What an engine's plug-in provides on the trainer: the calls to one server."""

import abc
import contextlib
import functools
import ssl
import urllib.parse
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

import httpcore  # noqa: F401  # httpx would import it on the I/O thread
import httpx
import msgspec

from transport import PeerLost
from transport._runtime import NobodyListens

from .messages import WorkerStatus

Pause = Literal["keep", "wait", "abort"]


class EngineRefusal(RuntimeError):
    """A server has answered, but not as asked."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class EngineServer(abc.ABC):
    """One replica of an engine. Its calls run on the I/O thread. `NobodyListens` from any of them means it is dead."""

    name: str
    """Also the name of its group in the job."""
    pausable = True
    """False for an engine that runs only when its owner calls it. That is not watched between pushes either."""

    def connected(self) -> contextlib.AbstractAsyncContextManager[object]:
        """Surrounds a series of calls."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    async def ping(self) -> None:
        """Return if its front end answers at all. This must not wait for a decode step."""

    @abc.abstractmethod
    async def ask(self, command: str) -> list[str]:
        """Every worker's answer to `Worker.answer`."""

    @abc.abstractmethod
    async def count_workers(self, answered: Sequence[WorkerStatus]) -> int:
        """How many workers `ask` should reach."""

    @abc.abstractmethod
    async def is_paused(self) -> bool: ...

    @abc.abstractmethod
    async def pause(self, mode: Pause) -> None:
        """Stop decoding. Nothing that was computed before may be reused after the next `Apply`."""

    @abc.abstractmethod
    async def label(self, version: int) -> None:
        """Tell the engine which version it has now."""

    @abc.abstractmethod
    async def resume(self, workers: Sequence[WorkerStatus]) -> None: ...


class HttpServer(EngineServer):
    """An engine that is reached over HTTP."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urllib.parse.urlsplit(url) if isinstance(url, str) else None
        if parts is None or parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"a server is a URL such as 'http://127.0.0.1:8000', not {url!r}")
        if parts.username or parts.query or parts.path.rstrip("/").endswith("/v1"):
            raise ValueError(f"give the root of the server at {parts.hostname}: no /v1, user name or query")
        if api_key is not None and not (
            isinstance(api_key, str) and api_key.isascii() and api_key.isprintable()
        ):
            raise ValueError("api_key must be one line of ASCII text")
        self.name = url
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"
        self._tls = _tls() if parts.scheme == "https" else False

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        # Not a client, which would log every request and follow the environment's proxies.
        # Both engines close a connection that has been idle for 5 s.
        self._http = httpx.AsyncHTTPTransport(verify=self._tls, limits=httpx.Limits(keepalive_expiry=2))
        async with self._http:
            yield

    async def call(self, route: str, body: object = None) -> Any:
        """POST `body`, or GET if it is None."""
        name, url = route.partition("?")[0], self.name.rstrip("/") + route
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            request = httpx.Request(method, url, headers=self._headers, content=content)
            async with contextlib.aclosing(await self._http.handle_async_request(request)) as response:
                await response.aread()
        except httpx.TransportError as error:
            cause = _root(error)
            kind = NobodyListens if isinstance(cause, ConnectionRefusedError) else PeerLost
            reason = "the connection was refused" if kind is NobodyListens else str(error) or repr(cause)
            raise kind(f"no answer to {name}: {reason}") from None
        if response.status_code != 200:
            status = response.status_code
            raise EngineRefusal(f"{name} has answered {status} {response.text[:2000]}", status)
        return msgspec.json.decode(response.content)


def _root(error: BaseException) -> BaseException:
    while (
        inner := error.exceptions[0]
        if isinstance(error, ExceptionGroup)
        else error.__cause__ or error.__context__
    ):
        error = inner
    return error


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
