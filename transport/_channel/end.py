"""What the two ends of a channel have in common."""

import secrets
import select
import threading
from dataclasses import dataclass
from typing import Any

import anyio

from .._link import Link, sockets
from .._runtime import Closed, ProtocolError, Signal, Tasks, TransportError, current
from .._runtime.recorder import DONE, FAILED, BaseRecorder, Owner, Recorder, Total
from .forms import Forms
from .wakeups import Doorbell


@dataclass(frozen=True)
class ChannelStatistics:
    """The counters of one end of a channel."""

    peer: str
    backend: str
    messages: int
    """That were sent, or that have arrived."""
    bytes: int
    """Of their tensors."""
    seconds: float
    """Spent on them. On a sender, that includes waiting for the receiver to make room."""
    pending: int
    """Messages that the receiver has not confirmed yet, or on a receiver, that wait for `recv`."""


def new_recorder(label: str, token: bytes) -> Recorder:
    return Recorder(Owner(secrets.token_hex(8), label), token)


class End:
    """State that the caller's thread and the I/O thread share under a lock. Made, and closed, on the latter.

    An end has fewer than 30 attributes: past that, CPython looks them up more slowly, which shows
    in the rate of small messages.
    """

    def __init__(self, link: Link, recorder: BaseRecorder[Any]) -> None:
        assert link.pipe
        self.link, self.peer, self.recorder, self.io = link, link.control.peer, recorder, current()
        self.error: TransportError | None = None
        self._pipe = link.pipe
        self._lock = threading.Lock()
        self._bell, self._forms = Doorbell(link.pipe, self._lock), Forms()
        self._changed, self._tasks = Signal(), Tasks()
        self._closed = False
        self._broken = False  # nothing more can move on the lane

    def _statistics(self, kind: str, pending: int) -> ChannelStatistics:
        total = self.recorder.totals.get((kind, DONE), Total())
        return ChannelStatistics(self.peer, self.link.name, total.count, total.bytes, total.seconds, pending)

    def _lane_error(self, error: BaseException) -> TransportError:
        """Why the channel ends when a step on its lane has raised."""
        if isinstance(error, ProtocolError):
            return ProtocolError(f"dropped {self.peer}: {error}")
        if isinstance(error, OSError | TransportError):
            return sockets.explained(error, f"lost {self.peer}")
        return TransportError(f"a transfer with {self.peer} failed: {error!r}")

    def _fail_after(self, seconds: float, error: TransportError) -> None:
        """On the I/O thread. The control connection may know a better reason by then."""

        async def fail() -> None:
            await anyio.sleep(seconds)
            self.link.control.fail(error)

        self._tasks.start(fail)

    def _note_loss(self, error: TransportError) -> None:
        if not isinstance(error, Closed):
            self.recorder.note("ended", FAILED, str(error), peer=self.peer, error=type(error).__name__)

    async def _wait_for_pipe(self, seconds: float) -> None:
        """For the I/O thread, which looks again after `seconds`, since the caller may take what it waits for."""
        wait = anyio.wait_readable if self._pipe.event == select.POLLIN else anyio.wait_writable
        with anyio.move_on_after(seconds):
            await wait(self._pipe.fileno())
