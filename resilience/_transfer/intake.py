"""One version of one route as it arrives, which other generators may read as far as it has come."""

import bisect
import logging
import secrets
from collections.abc import Callable, Sequence

import torch

from transport import TransportError
from transport._runtime import Buffer, Signal, offsets, typed
from transport.backends import Payload

from .._agreement import Failure, Fault
from .._membership import Stamp
from . import delta as _delta
from .protocol import Batch, Refused
from .read_client import ReadClient
from .snapshot_refs import Delta, Lendable, Meter, Wanted
from .staging import Landing, Route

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
        self.have = [False] * len(route.uses)
        self.damaged = False
        self.wire_bytes = self.dense_bytes = 0
        self._deltas: dict[int, Delta] = {}
        self._received = received
        self._ended = False
        self._changed = Signal()

    def lacking(self) -> list[int]:
        return [index for index, there in enumerate(self.have) if not there]

    def end(self) -> Landing:
        """No more will come. Returns what has."""
        self._ended = True
        self._changed.notify()
        route = self.route
        if self.writer is None and all(self.have):
            route.base = self.stamp
            return route.staged()
        arrived = [index for index, there in enumerate(self.have) if there]
        views = [route.staged().views[index] for index in arrived] if self.writer is None else None
        return Landing([route.uses[index] for index in arrived], views)

    async def take(self, source: ReadClient, batch: Batch, indices: Sequence[int]) -> None:
        """Receive one batch. What arrives whole counts, also if the rest is cut off."""
        sizes = self.route.wanted.sizes
        if not all(
            index in indices and length <= sizes[index] for index, (length, _) in batch.deltas.items()
        ) or (batch.deltas and self.base is None):
            raise source.link.control.violation("it sent deltas that were not asked for")
        dense = [index for index in indices if index not in batch.deltas]
        arrived: list[int] = []
        try:
            await source.link.run(lambda: self._receive(source, dense, batch, arrived))
        finally:
            for index in arrived:
                self.have[index] = True
            nbytes = sum(sizes[index] for index in arrived if index not in batch.deltas)
            self.dense_bytes += nbytes
            nbytes += sum(length for length, _ in batch.deltas.values())
            self.wire_bytes += nbytes
            self._received.nbytes += nbytes
            self._changed.notify()

    def _receive(self, source: ReadClient, dense: list[int], batch: Batch, arrived: list[int]) -> None:
        route = self.route
        starts, nbytes = offsets((route.wanted.sizes[index], route.dtypes[index].itemsize) for index in dense)
        if self.writer:
            if source.window is None or source.window.tensor.nbytes < nbytes:
                source.window = Buffer(nbytes + (1 << 20), route.place.device, pinned=route.place.pinned)
            tensors = [source.window.tensor[:nbytes]]
        else:
            tensors = route.memory(dense)
        blobs = bytearray(sum(length for length, _ in batch.deltas.values()))
        payload = Payload([*tensors, torch.frombuffer(blobs, dtype=torch.uint8)] if blobs else tensors)
        try:
            if payload.nbytes:
                source.link.backend.recv(payload)
        except (TransportError, OSError):
            ends = [start + route.wanted.sizes[index] for start, index in zip(starts, dense, strict=True)]
            arrived += [] if self.writer else dense[: bisect.bisect_right(ends, payload.arrived())]
            raise
        if self.writer:
            uses = [route.uses[index] for index in dense]
            parts = zip(starts, dense, uses, strict=True)
            self.writer(
                Landing(
                    uses, [typed(tensors[0], at, route.dtypes[i], u.piece.box.shape) for at, i, u in parts]
                )
            )
        arrived += dense
        at = 0
        for index, (length, checksum) in batch.deltas.items():
            if self._patch(index, Delta(bytes(blobs[at : at + length]), checksum), source):
                arrived.append(index)
            at += length

    def _patch(self, index: int, delta: Delta, source: ReadClient) -> bool:
        view = self.route.staged().views[index]
        try:
            _delta.patch(delta.blob, view)
            if _delta.checksum(view) != delta.checksum:
                raise _delta.Damaged("the result does not have the publisher's checksum")
        except _delta.Damaged as error:
            name = self.route.uses[index].piece.name
            log.warning(
                "fetching part of %r again: its delta from %s is damaged: %s",
                name,
                source.link.control.peer,
                error,
            )
            self.damaged = True
            return False
        self._deltas[index] = delta
        return True

    # As a relay

    def has_deltas(self, base: Stamp) -> bool:
        return base == self.base

    async def available(self, wanted: Wanted, indices: Sequence[int]) -> int:
        mine = wanted.within(self.route.wanted)
        while True:
            ready = (own is not None and self.have[own] for own in map(mine.__getitem__, indices))
            if count := next((n for n, there in enumerate(ready) if not there), len(indices)):
                return count
            if self._ended or mine[indices[0]] is None:
                raise Refused(Failure(Fault.UNAVAILABLE, "it has not received that part"))
            await self._changed.wait()

    def pack(self, wanted: Wanted, indices: Sequence[int], base: Stamp | None) -> list[torch.Tensor | Delta]:
        mine, views = wanted.within(self.route.wanted), self.route.staged().views
        parcels: list[torch.Tensor | Delta] = []
        for index in indices:
            own = mine[index] or 0
            box, held = wanted.pieces[index].box, self.route.uses[own].piece.box
            if box != held:
                parcels.append(views[own][box.slices(held)])
            else:
                parcels.append(self._deltas[own] if base and own in self._deltas else views[own])
        return parcels
