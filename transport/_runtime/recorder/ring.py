"""One owner's recent events, and its totals.

There is no lock, which a fork could inherit: each step is atomic, and readers copy before they look.
"""

import itertools
import os
import re
import socket
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from . import format
from .format import CANCELLED, DONE, FAILED, OPEN, TIMEOUT, E, Event, Header, Owner

# For each kind and state, so that a flood of one sort never pushes out the last of another.
_KEPT, _FAILURES_KEPT = 256, 64
_MOMENT = 0.1
_LONGEST_TEXT = 600
_PRINTED_VALUES = re.compile(r"\b(tensor|array)\((?:[\[\d-]|True|False|nan|inf|indices=)[^)]*\)?")
_TELLING = 8  # so many characters of a token are not in a text by chance


@dataclass
class Total:
    """The sum of all operations of one kind and outcome."""

    count: int = 0
    seconds: float = 0.0
    bytes: int = 0


class BaseRecorder(Generic[E]):
    """The latest events of each kind and state, and totals of all."""

    event: type[E]

    def __init__(self, owner: Owner, token: bytes = b"") -> None:
        self.owner = owner
        self.totals: dict[tuple[str, str], Total] = {}
        """By kind and outcome. From another thread, copy it before looking inside."""
        self.changes = 0
        self.closed = False
        self.alarm: Callable[[], None] = lambda: None  # asks for a dump now
        self._token = token.decode(errors="replace")
        self._numbers = itertools.count()
        self._tallied: dict[str, tuple[E, Total]] = {}
        self._open: dict[int, E] = {}
        self._rings: defaultdict[tuple[str, str], deque[E]] = defaultdict(deque)

    def operation(self, kind: str, **fields: Any) -> "Operation[E]":
        """For `with`, which gives the event to fill in. An exception decides its state."""
        return Operation(self, self.begin(kind, **fields))

    def begin(self, kind: str, **fields: Any) -> E:
        event = self.event(next(self._numbers), kind, OPEN, time.monotonic(), **fields)
        self._open[event.seq] = event
        self.changes += 1
        return event

    def end(self, event: E, error: BaseException | None = None, state: str | None = None) -> None:
        """Only the first end counts."""
        if event.state != OPEN:
            return
        event.end = time.monotonic()
        if error is not None:
            event.error, event.detail = type(error).__name__, self.clean(_said(error))
            event.fail(error)
        event.state = state or _outcome(error)
        if (total := self.totals.get(key := (event.kind, event.state))) is None:
            total = self.totals[key] = Total()
        total.count += 1
        total.seconds += event.end - event.start
        total.bytes += event.bytes
        ring = self._rings[key]
        if error is not None and ring and self._repeats(ring[-1], event):
            last = ring[-1]
            last.end, last.detail, last.names = event.end, event.detail, event.names
            last.repeats += 1
            self.changes += 1
        else:
            self._keep(event)
        del self._open[event.seq]

    def tally(self, kind: str, start: float, nbytes: int, peer: str) -> None:
        """A success that was too quick for an event of its own. Those within a moment of each other share one."""
        now, last = time.monotonic(), self._tallied.get(kind)
        if last is None or now - last[0].start > _MOMENT or last[0].peer != peer:
            event = self.begin(kind, peer=peer, bytes=nbytes)
            event.start = start
            self.end(event)
            self._tallied[kind] = event, self.totals[kind, DONE]
            return
        event, total = last
        event.end = now
        event.bytes += nbytes
        event.repeats += 1
        total.count += 1
        total.seconds += now - start
        total.bytes += nbytes
        self.changes += 1

    def note(self, kind: str, state: str = DONE, detail: str = "", **fields: Any) -> None:
        now = time.monotonic()
        self._keep(
            self.event(
                next(self._numbers), kind, state, now, now, detail=detail and self.clean(detail), **fields
            )
        )

    def close(self, error: BaseException | None = None, detail: str = "", **fields: Any) -> None:
        if not self.closed:
            name = None if error is None else type(error).__name__
            self.note(
                "close", _outcome(error), detail if error is None else _said(error), error=name, **fields
            )
            self.closed = True

    def close_at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # the one that nothing has handled
        self.close(error, "its process ended without closing it")

    def clean(self, text: str) -> str:
        """An error's text is the caller's, and may quote anything."""
        text = _without(self._token, text) if self._token else text
        text = _PRINTED_VALUES.sub(r"\1(...)", text[:_LONGEST_TEXT])
        return text.encode(errors="replace").decode()

    def events(self) -> list[E]:
        """The newest first."""
        # The open ones first: one that ends meanwhile is then found twice, and not missed.
        events = self._open.copy()
        for ring in list(self._rings.values()):
            events.update({event.seq: event for event in ring.copy()})
        return [events[seq] for seq in sorted(events, reverse=True)]

    def dump(self, interval: float = 0.0) -> bytes:
        closed, events = self.closed, self.events()
        host, now = socket.gethostname(), time.monotonic()
        header = Header(format.FORMAT, self.owner, host, os.getpid(), now, time.time(), interval, closed)
        return format.encode(header, events)

    def _keep(self, event: E) -> None:
        ring = self._rings[event.kind, event.state]
        ring.append(event)
        if len(ring) > (_KEPT if event.error is None else _FAILURES_KEPT):
            ring.popleft()
        self.changes += 1
        if event.state in (FAILED, TIMEOUT):
            self.alarm()

    def _repeats(self, last: E, event: E) -> bool:
        """As when a caller polls with a short timeout."""
        done = self._rings.get((event.kind, DONE))
        same = (last.error, last.subject) == (event.error, event.subject)
        return same and not (event.size or (done and done[-1].seq > last.seq))


class Recorder(BaseRecorder[Event]):
    """For one end of a channel."""

    event = Event


class Operation(Generic[E]):
    """Records an event for as long as a `with` block lasts."""

    __slots__ = ("_event", "_recorder")

    def __init__(self, recorder: BaseRecorder[E], event: E) -> None:
        self._recorder, self._event = recorder, event

    def __enter__(self) -> E:
        return self._event

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._recorder.end(self._event, error)


def _without(token: str, text: str) -> str:
    if len(token) < _TELLING:  # it may well be part of a word
        return re.sub(rf"(?<!\w){re.escape(token)}(?!\w)", "<token>", text)
    text = text.replace(token, "<token>").replace(repr(token)[1:-1], "<token>")
    before, found, rest = text.rpartition(token[:_TELLING])
    return f"{before}<token>" if found and token.startswith(found + rest) else text  # the text was cut in it


def _outcome(error: BaseException | None) -> str:
    if error is None:
        return DONE
    if isinstance(error, TimeoutError):
        return TIMEOUT
    return FAILED if isinstance(error, Exception) else CANCELLED


def _said(error: BaseException) -> str:
    try:
        return str(error) if isinstance(error, Exception | SystemExit) else ""
    except Exception:
        return ""
