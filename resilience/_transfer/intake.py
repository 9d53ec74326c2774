"""One version of one route as it arrives, which other generators may read as far as it has come."""

import itertools
import logging
import secrets
from collections.abc import Callable

import numpy as np
import torch

from transport import TransportError
from transport._runtime import Checksum, Signal, fault_point, in_thread
from transport.backends import Payload

from .._agreement import Failure, Fault
from .._membership import Stamp
from . import delta as _delta
from .protocol import Batch, Patch, Refused
from .read_client import ReadClient
from .route import WINDOW, Route, Staging
from .snapshot_refs import Basis, Delta, Lendable, Meter, PackedBatch
from .staging import Landing
from .wanted import Wanted, in_order

log = logging.getLogger("rl_bridge")
Writer = Callable[[Landing], None]


class Intake(Lendable):
    """Pieces land in the route's staging, or with a `writer` go through a small window into the weights."""

    def __init__(self, route: Route, stamp: Stamp, writer: Writer | None, received: Meter) -> None:
        super().__init__(route.layout)
        self.id = secrets.token_bytes(8)
        self.route, self.stamp, self.writer = route, stamp, writer
        # Staging that holds any mix of this base and later versions is put right by a delta from the base.
        self.base = route.base if route.base != stamp and not writer else None
        self.have = np.zeros(len(route.uses), bool)
        self.damaged = False  # then it asks for no more deltas
        self.wire_bytes = self.dense_bytes = 0
        self._deltas: dict[int, tuple[int, Delta]] = {}  # by a batch's first piece: its end, and its delta
        self._received = received
        self._ended = False
        self._changed = Signal()

    async def make_room(self) -> None:
        """Outside `Link.run`, where a lack of memory would count as the link's failure."""
        route = self.route
        if self.writer:
            await in_thread(route.window)
        elif not route.ready:
            self.base = None
            await in_thread(route.staged)

    def end(self) -> Landing:
        """No more will come. Returns what has."""
        self._ended = True
        self._changed.notify()
        route, staging = self.route, None if self.writer else self.route.staging
        if self.have.all():
            route.base = self.stamp if staging else route.base
            return staging.landing if staging else route.unstaged
        have = self.have.tolist()
        views = list(itertools.compress(staging.landing.views, have)) if staging else None
        return Landing(list(itertools.compress(route.uses, have)), views)

    async def take(self, source: ReadClient, batch: Batch, start: int) -> None:
        """Receive one batch. What arrives whole counts, also if the rest is cut off."""
        wanted, patch, stop, end = self.route.wanted, batch.patch, start + batch.count, start
        low, high = wanted.span(start, stop)
        if patch and not (self.base and patch.length <= high - low and in_order(patch.dense, low, high)):
            raise source.link.control.violation("it sent a delta that was not asked for")
        if self.writer and batch.count > 1 and high - low > WINDOW:
            raise source.link.control.violation("it sent a larger batch than was asked for")

        def receive(payload: Payload) -> None:
            payload.grain = batch.grain
            payload.arrived()  # clears the marks of its last use
            if payload.nbytes:
                source.link.backend.recv(payload)

        def dense() -> None:
            nonlocal end
            payload = self.route.staged().batches.payload((low, high))
            try:
                receive(payload)
            except (TransportError, OSError):
                end = wanted.reach(start, payload.arrived())
                raise
            end = stop

        def written(writer: Writer) -> None:
            nonlocal end
            window = self.route.in_window(start, stop)
            receive(window.batches.payload((0, high - low)))
            writer(window.landing)
            end = stop

        def patched(patch: Patch) -> None:
            nonlocal end
            staging, delta = self.route.staged(), Delta(patch, bytearray(patch.length))
            receive(staging.batches.payload(*patch.dense))
            receive(blob_payload(delta))
            if self._patch(staging.buffer.tensor[low:high], delta, source):
                self._deltas[start], end = (stop, delta), stop

        try:
            await source.link.run(
                lambda: patched(patch) if patch else written(self.writer) if self.writer else dense()
            )
        finally:
            self.have[start:end] = True
            nbytes = wanted.count([(start, end)])
            if patch:
                nbytes = patch.length + sum(b - a for a, b in patch.dense)
            else:
                self.dense_bytes += nbytes
            self.wire_bytes += nbytes
            self._received.nbytes += nbytes
            self._changed.notify()

    def _patch(self, data: torch.Tensor, delta: Delta, source: ReadClient) -> bool:
        fault_point("delta.received", data)
        try:
            _delta.patch(delta.blob, data)
            if Checksum(parallel=delta.patch.parallel).update(data).digest() != delta.patch.checksum:
                raise _delta.Damaged("the result does not have the publisher's checksum")
        except _delta.Damaged as error:
            peer = source.link.control.peer
            log.warning("fetching %d bytes again: their delta from %s is damaged: %s", len(data), peer, error)
            self.damaged = True
            return False
        return True

    # As a relay

    def has_deltas(self, base: Stamp) -> bool:
        return base == self.base

    async def available(self, wanted: Wanted, start: int, stop: int, basis: Basis | None) -> int:
        mine = self.route.wanted
        if not wanted.knows(mine):
            await in_thread(lambda: wanted.within(mine))
        own = wanted.within(mine).indices[start:stop]
        while not (ready := self.have[own] & (own >= 0))[0]:
            if self._ended or own[0] < 0:
                raise Refused(Failure(Fault.UNAVAILABLE, "it has not received that part"))
            await self._changed.wait()
        stop = stop if ready.all() else start + int(ready.argmin())
        if basis and wanted.digest == mine.digest:  # a delta is passed on whole, as it came
            if start in self._deltas:
                return min(stop, self._deltas[start][0])
            return min([stop, *(first for first in list(self._deltas) if first > start)])
        return stop

    def pack(self, wanted: Wanted, start: int, stop: int, basis: Basis | None, grain: int) -> PackedBatch:
        staging: Staging | None = self.route.staging
        if staging is None or self.writer:
            raise Refused(Failure(Fault.UNAVAILABLE, "it keeps no staging"))
        batches = wanted.batches(staging, staging.buffer, wanted.within(self.route.wanted).table)
        end, delta = self._deltas.get(start, (None, None))
        if delta and basis and end == stop and wanted.digest == self.route.wanted.digest:
            return PackedBatch(batches.payload(*delta.patch.dense), delta)
        return PackedBatch(batches.payload(wanted.span(start, stop)))


def blob_payload(delta: Delta) -> Payload:
    return Payload([torch.frombuffer(delta.blob, dtype=torch.uint8)] if delta.blob else [])
