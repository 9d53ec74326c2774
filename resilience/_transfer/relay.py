"""Which earlier reader a new reader of a version is referred to, so that the holder sends each byte once.

A reader is only ever referred to one that joined the chain before it, so the references form no cycle.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from transport._runtime import fault_point, in_thread

from .._membership import MemberRecord, Stamp
from .protocol import Leg, Referral
from .wanted import Wanted, spans

LEAST_RELAYED = 1 << 20  # fewer bytes than this are not worth another hop


@dataclass(frozen=True)
class Stop:
    """A reader in a chain."""

    member: MemberRecord
    intake: bytes | None  # None if it serves nobody
    wanted: Wanted
    base: Stamp | None  # set if it gets deltas


class Chain:
    """The readers of one version from one holder, in the order in which they came."""

    def __init__(self) -> None:
        self._number = 0
        self._stops: dict[str, Stop] = {}
        self.least_bytes = LEAST_RELAYED
        fault_point("relay.chain", self)

    async def compare(self, reader: Stop, holder: MemberRecord) -> None:
        """Do the part of `join` that takes a step for each piece, off the thread that sends heartbeats."""
        while others := [
            stop.wanted
            for stop in _overlapping(reader, list(self._stops.values()), holder)
            if not reader.wanted.knows(stop.wanted)
        ]:
            await in_thread(functools.partial(reader.wanted.within, others[0]))

    def join(
        self, reader: Stop, failed: int, holder: MemberRecord, alive: dict[str, MemberRecord]
    ) -> Referral | None:
        """Where the reader should go, or None if it should read from the holder."""
        if failed == self._number or reader.member.id in self._stops:
            # Any stop before it may be the cause, and those after it depend on it, so a new chain begins.
            self._number += 1
            self._stops = {}
        earlier = [stop for stop in reversed(self._stops.values()) if stop.member.id in alive]
        if reader.intake:
            self._stops[reader.member.id] = reader
        legs = _legs(reader, earlier, holder, self.least_bytes)
        return Referral(self._number, legs) if legs else None


def _legs(reader: Stop, earlier: Sequence[Stop], holder: MemberRecord, least_bytes: int) -> list[Leg]:
    """`earlier` has the latest reader first, which is the one that nobody reads from yet."""
    if reader.wanted.nbytes < least_bytes:
        return []
    me = reader.member
    local = [stop for stop in earlier if stop.member.host == me.host]
    twins = [
        stop
        for stop in (local if holder.host == me.host else earlier)
        if stop.wanted.digest == reader.wanted.digest and reader.base in (None, stop.base)
    ]
    if twins:
        twin = min(twins, key=lambda stop: (stop.member.host != me.host, stop.member.domain != me.domain))
        return [Leg(twin.member.id, twin.intake or b"", None)]
    legs, left = [], np.ones(len(reader.wanted.pieces), bool)
    for stop in _overlapping(reader, earlier, holder):
        some = left & (reader.wanted.within(stop.wanted).indices >= 0)
        if reader.wanted.sizes[some].sum() >= least_bytes:
            legs.append(Leg(stop.member.id, stop.intake or b"", spans(some)))
            left &= ~some
    return legs


def _overlapping(reader: Stop, earlier: Sequence[Stop], holder: MemberRecord) -> list[Stop]:
    """With another layout it can still take whole pieces from its own host. Its deltas are smaller than those."""
    if reader.base or holder.host == reader.member.host:
        return []
    return [stop for stop in earlier if stop.member.host == reader.member.host]
