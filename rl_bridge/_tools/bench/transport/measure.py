"""Runs one method in two fresh processes, over every load."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import torch

from ...procs import Child, ChildError, ask, gather, reference, stop
from ...ranks import meeting_file
from ..harness import Bench
from .end import Absent, End, Load, Method, Setup, Span, serve

_NOTICE = 0.002  # For the following end to be waiting.
_TRAIN_BYTES, _TRAIN_MESSAGES = 64 << 20, 200
_LATENCIES = 7  # In a round, for a small message.
_IDLE_SECONDS = 2.0


@dataclass(frozen=True)
class Entry:
    """One of our backends, or a peer."""

    name: str
    method: Method
    options: dict[str, str] = field(default_factory=dict)
    device: str = "cpu"

    @property
    def is_ours(self) -> bool:
        return "backend" in self.options


class Point(msgspec.Struct):
    load: Load
    latencies: list[float]  # Seconds, for one message on a quiet link.
    periods: list[float]  # Seconds for each message, when they are sent back to back.

    @property
    def latency(self) -> float:
        return statistics.median(self.latencies)

    @property
    def rate(self) -> float:
        """In bytes per second."""
        return self.load.nbytes / statistics.median(self.periods)


class Series(msgspec.Struct):
    name: str
    points: list[Point] = []
    idle_share: float | None = None  # Of one core, on the busier end.
    absent: str | None = None


def measure(bench: Bench, entry: Entry, loads: Sequence[Load]) -> Series:
    if entry.device == "cuda" and not torch.cuda.is_available():
        return Series(entry.name, absent="there is no GPU that torch can use")
    bench.progress(entry.name)
    series = Series(entry.name, [Point(load, [], []) for load in loads])
    extent = max(load.extent for load in loads)
    try:
        with meeting_file() as meeting:
            setup = Setup(reference(entry.method), entry.options, entry.device, extent, meeting)
            ends = _open(bench, entry.name, setup)
            # Each round visits every load, so that no figure rests on one moment of a machine's life.
            for left in reversed(range(bench.rounds)):
                for point in series.points:
                    _round(entry.name, ends, point, verified=not left)
            if entry.is_ours:
                shares: list[float] = ask(ends, End.idle, time.monotonic() + _IDLE_SECONDS)
                series.idle_share = max(shares)
            stop(ends)
        return series
    except ChildError as error:
        if error.kind != Absent.__name__:
            raise
        return Series(entry.name, absent=error.text)
    finally:
        bench.supervisor.kill_all()


def _open(bench: Bench, name: str, setup: Setup) -> list[Child]:
    """Start the receiver and the sender, and carry what they swap until both are ready."""
    ends = [
        bench.supervisor.start(f"the {role} of {name}", serve, setup, role == "sender")
        for role in ("receiver", "sender")
    ]
    while None not in (said := gather(ends)):
        for end, data in zip(ends, reversed(said), strict=True):
            end.send(data)
    return ends


def _round(name: str, ends: list[Child], point: Point, *, verified: bool) -> None:
    load = point.load

    def timed(messages: int) -> float:
        ask(ends, End.change)
        spans: list[Span] = ask(ends, End.move, messages, time.monotonic() + _NOTICE)
        return (spans[0].end - max(span.start for span in spans)) / messages

    def verify() -> None:
        if verified and len(set(ask(ends, End.digest))) > 1:
            raise ChildError(f"{name} delivered wrong bytes in {load.count} tensors of {load.size} bytes")

    train = min(_TRAIN_MESSAGES, max(1, _TRAIN_BYTES // load.nbytes))
    ask(ends, End.prepare, load)
    if train > 1 or not point.periods:
        timed(train)  # The warm-up.
    point.latencies += [timed(1) for _ in range(min(train, _LATENCIES))]
    if train > 1:
        verify()
    point.periods.append(timed(train) if train > 1 else point.latencies[-1])
    verify()
