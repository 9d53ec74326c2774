"""Runs one method in two fresh processes, over every load."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ...procs import Child, ChildError, Supervisor
from .end import Job, Load, Method, Opened, Order, Span, Swap, serve

_NOTICE = 0.002  # For the following end to be waiting.
_TRAIN_BYTES, _TRAIN_MESSAGES = 64 << 20, 200
_LATENCIES = 7  # In a round, for a small message.
_IDLE_SECONDS = 2.0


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

    def at(self, load: Load) -> Point | None:
        return next((point for point in self.points if point.load == load), None)


def measure(
    supervisor: Supervisor,
    name: str,
    method: Method,
    options: Mapping[str, str],
    loads: Sequence[Load],
    *,
    rounds: int,
    device: str,
    idle: bool,
) -> Series:
    extent = max(load.extent for load in loads)
    job = Job(f"{method.__module__}:{method.__name__}", dict(options), device, extent)
    try:
        ends = [
            supervisor.start(f"the {role} of {name}", serve, job, role == "sender")
            for role in ("sender", "receiver")
        ]
        if absent := _open(ends):
            return Series(name, absent=absent)
        series = Series(name, [Point(load, [], []) for load in loads])
        # Each round visits every load, so that no figure rests on one moment of a machine's life.
        for left in reversed(range(rounds)):
            for point in series.points:
                _round(name, ends, point, verified=not left)
        if idle:
            series.idle_share = max(_both(ends, Order("idle", at=time.monotonic() + _IDLE_SECONDS)))
        for end in ends:
            end.send(Order("stop"))
        for end in ends:
            end.join()
        return series
    finally:
        supervisor.kill_all()


def _open(ends: list[Child]) -> str | None:
    """Carry what the ends swap until both are open. Returns why they cannot be."""
    while True:
        said = []
        for end in ends:
            said.append(msgspec.convert(end.recv(), Swap | Opened))
            if isinstance(said[-1], Opened) and said[-1].absent:
                return said[-1].absent
        if isinstance(said[0], Opened):
            return None
        for end, swap in zip(ends, reversed(said), strict=True):
            end.send(swap.data)


def _round(name: str, ends: list[Child], point: Point, *, verified: bool) -> None:
    load = point.load

    def timed(messages: int) -> float:
        _both(ends, Order("change"))
        spans = _both(ends, Order("move", messages=messages, at=time.monotonic() + _NOTICE), Span)
        return float(spans[1].end - max(span.start for span in spans)) / messages

    def verify() -> None:
        if verified and len(set(_both(ends, Order("digest")))) > 1:
            raise ChildError(f"{name} delivered wrong bytes in {load.count} tensors of {load.size} bytes")

    train = min(_TRAIN_MESSAGES, max(1, _TRAIN_BYTES // load.nbytes))
    _both(ends, Order("prepare", load))
    if train > 1 or not point.periods:
        timed(train)  # The warm-up.
    point.latencies += [timed(1) for _ in range(min(train, _LATENCIES))]
    if train > 1:
        verify()
    point.periods.append(timed(train) if train > 1 else point.latencies[-1])
    verify()


def _both(ends: list[Child], order: Order, kind: Any = Any) -> list[Any]:
    for end in reversed(ends):
        end.send(order)
    return [end.recv(kind) for end in ends]
