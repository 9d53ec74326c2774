"""What `rl-bridge verify` may read of a trainer rank."""

from resilience._transfer import Live

from .._member import MOVED_ON, CheckedPart, Held, Readable, Unreadable
from .snapshots import Snapshot, Snapshots


def readable(snapshots: Snapshots) -> dict[Held, Readable]:
    return {
        Held(s.stamp, s.holding.layout.digest, s.term or 0): _published(snapshots, s)
        for s in snapshots.all
        if s.stamp
    }


def _published(snapshots: Snapshots, snapshot: Snapshot) -> Readable:
    holding = snapshot.holding

    def check(parts: list[CheckedPart]) -> None:
        if snapshot not in snapshots.all:  # it is taken out before its memory is used again
            raise Unreadable(MOVED_ON)
        if isinstance(holding, Live) and not holding.unchanged((part.name, part.box) for part in parts):
            raise Unreadable("it keeps no snapshot, and its weights have changed since it published them")

    return Readable(lambda: holding.stock, check)
