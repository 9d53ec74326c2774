"""A link: a control connection, and the backend that moves bytes one way beside it."""

import copy
import enum
from collections.abc import Callable
from typing import TypeVar

import anyio

from .._runtime import Lock, PeerLost, TransportError, in_thread
from ..backends import Backend, Pipe
from . import sockets
from .connection import Connection
from .negotiation import Settings, negotiate
from .server import Server

T = TypeVar("T")


class Link:
    """Lives on the I/O thread. When either half fails, so does the other."""

    def __init__(
        self, control: Connection, settings: Settings, name: str, backend: Backend, pipe: Pipe | None
    ) -> None:
        self.control, self.settings, self.name, self.backend = control, settings, name, backend
        self.pipe = pipe
        """For a channel's lane. Only a link whose dialer sends has one."""
        self._turn = Lock()
        self._closed = False
        control.on_end(backend.abort)

    @classmethod
    async def dial(
        cls, address: str, service: enum.IntEnum, settings: Settings, peer: str, *, sending: bool
    ) -> "Link":
        control = await Connection.dial(address, service, settings.token, settings.lease, peer)
        try:
            return cls(control, settings, *await negotiate(control, settings, sending, address))
        except BaseException:
            await control.aclose()
            raise

    @classmethod
    async def accept(
        cls, control: Connection, server: Server, settings: Settings, *, sending: bool
    ) -> "Link":
        return cls(control, settings, *await negotiate(control, settings, sending, server))

    async def run(self, job: Callable[[], T], grace: float = 0.0) -> T:
        """Run a job that calls the backend. The bytes have no frames, so one cut short ends the link."""
        with anyio.CancelScope(shield=True):  # the peer has been told to expect this job
            await self._turn.acquire()
        try:
            self.control.check()
            return await in_thread(job, self.interrupt, grace)
        except Exception as error:
            if isinstance(error, TransportError | OSError):
                reason = sockets.explained(error, f"lost {self.control.peer} ({self.name})")
            else:
                reason = TransportError(f"a transfer with {self.control.peer} failed: {error!r}")
            self.control.fail(reason)
            first = self.control.error or reason
            if isinstance(error, TransportError) and self.control.hung_up:
                first = reason  # the peer may have hung up only because this end's backend had failed
            raise copy.copy(first) from error
        finally:
            self._turn.release()

    def interrupt(self) -> None:
        self.control.fail(
            PeerLost(f"the link to {self.control.peer} was given up in the middle of a transfer")
        )

    async def aclose(self, linger: float = 0.0) -> None:
        try:
            await self.control.aclose(linger)
        finally:
            with anyio.CancelScope(shield=True):
                async with self._turn:
                    if not self._closed:
                        self._closed = True
                        if self.pipe:
                            self.pipe.close()
                        await in_thread(self.backend.close)
