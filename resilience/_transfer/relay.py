"""Which earlier reader a new reader of a version is referred to, so that the holder sends each byte once.

A reader is only ever referred to one that joined the chain before it, so the references form no cycle.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .._membership import Member, Stamp
from .protocol import Leg, Referral
from .snapshot_refs import Wanted

_WORTH = 1 << 20  # fewer bytes than this are not worth another hop


@dataclass(frozen=True)
class Stop:
    """A reader in a chain."""

    member: Member
    intake: bytes | None  # None if it serves nobody
    wanted: Wanted
    base: Stamp | None  # set if it gets deltas


class Chain:
    def __init__(self) -> None:
        self._number = 0
        self._stops: dict[str, Stop] = {}

    def join(self, reader: Stop, failed: int, holder: Member, alive: dict[str, Member]) -> Referral | None:
        """Where the reader should go, or None if it should read from the holder."""
        if failed == self._number or reader.member.id in self._stops:
            # Any stop before it may be the cause, and those after it depend on it, so a new chain begins.
            self._number += 1
            self._stops = {}
        earlier = [stop for stop in reversed(self._stops.values()) if stop.member.id in alive]
        if reader.intake:
            self._stops[reader.member.id] = reader
        legs = _legs(reader, earlier, holder) if reader.wanted.nbytes >= _WORTH else []
        return Referral(self._number, legs) if legs else None


def _legs(reader: Stop, earlier: Sequence[Stop], holder: Member) -> list[Leg]:
    """`earlier` has the latest reader first, which is the one that nobody reads from yet."""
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
    # With another layout it can still take whole pieces from its own host. Its deltas are smaller than those.
    legs, left = [], set(range(len(reader.wanted.pieces)))
    for stop in local if reader.base is None and holder.host != me.host else ():
        within = reader.wanted.within(stop.wanted)
        indices = sorted(index for index in left if within[index] is not None)
        if sum(reader.wanted.sizes[index] for index in indices) >= _WORTH:
            legs.append(Leg(stop.member.id, stop.intake or b"", indices))
            left.difference_update(indices)
    return legs
