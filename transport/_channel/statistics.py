"""What one end of a channel has done, and why it ended."""

import secrets
from dataclasses import dataclass
from typing import Any

from .._link import Link, sockets
from .._runtime import Closed, ProtocolError, TransportError
from .._runtime.recorder import DONE, FAILED, BaseRecorder, Owner, Recorder, Total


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


def statistics(link: Link, recorder: BaseRecorder[Any], kind: str, pending: int) -> ChannelStatistics:
    total = recorder.totals.get((kind, DONE), Total())
    return ChannelStatistics(link.control.peer, link.name, total.count, total.bytes, total.seconds, pending)


def new_recorder(end: str, token: bytes) -> Recorder:
    return Recorder(Owner(secrets.token_hex(8), end), token)


def note_loss(recorder: BaseRecorder[Any], peer: str, error: TransportError) -> None:
    if not isinstance(error, Closed):
        recorder.note("ended", FAILED, str(error), peer=peer, error=type(error).__name__)


def lane_error(peer: str, error: BaseException) -> TransportError:
    """Why a channel ends when a step on its lane has raised."""
    if isinstance(error, ProtocolError):
        return ProtocolError(f"dropped {peer}: {error}")
    if isinstance(error, OSError | TransportError):
        return sockets.explained(error, f"lost {peer}")
    return TransportError(f"a transfer with {peer} failed: {error!r}")
