"""Which version is complete: the trainer's first rank decides it from what each rank has published."""

import math
from collections.abc import Mapping

import msgspec

from .._membership import Head, Holding, Stamp, View

_FIRST_HOLD, _LONGEST_HOLD = 0.1, 5.0


class Published(msgspec.Struct, frozen=True, omit_defaults=True):
    """A trainer rank's whole state, as it tells the first rank."""

    snapshots: tuple[tuple[int, bytes], ...] = ()  # version and layout digest, in rising order
    closing: bool = False
    finished: bool = False
    misses: int = 0  # how often a reader has come too late for a version
    # By version: the id of a comparison of replicas, and digests of samples of those that this rank holds.
    samples: dict[int, tuple[bytes, tuple[int | None, ...]]] = {}


class Tally(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which version is complete, as the trainer's first rank tells the others."""

    complete: int | None = None
    announced: int | None = None  # what readers are told: `complete`, or an older one while they keep missing
    floor: int | None = None  # an incomplete version below this was skipped by some rank
    comparing: bool = False  # every rank has published a later version than `complete`


class Counter:
    """Finds the complete version from the trainer ranks' reports, on the first rank and for one view."""

    def __init__(self, view: View) -> None:
        self.head: Head | None = None
        self.wake = math.inf
        self._view = view
        self._misses = 0
        self._hold, self._hold_until = _FIRST_HOLD, -math.inf

    def decide(
        self, now: float, statuses: Mapping[str, Published], manifests: Mapping[int, bytes] | None = None
    ) -> Tally:
        """With `manifests`, only the versions that have one can be complete."""
        self.wake = math.inf
        ranks = {member: statuses.get(member, Published()) for member in self._view.members}
        held = {member: dict(status.snapshots) for member, status in ranks.items()}
        common = set.intersection(*(set(versions) for versions in held.values()))
        newest = max(common, default=None)
        common &= common if manifests is None else manifests.keys()
        complete = max(common, default=None)
        beyond = [[v for v in versions if complete is None or v > complete] for versions in held.values()]
        floor = max((versions[0] for versions in beyond if versions), default=None)
        if complete is None:
            return Tally(floor=floor, comparing=newest is not None)

        announced = complete
        closing = any(status.closing for status in ranks.values())
        finished = any(status.finished and status.snapshots[-1][0] == complete for status in ranks.values())
        misses = sum(status.misses for status in ranks.values())
        if (
            self.head
            and self.head.stamp.version in common
            and now < self._hold_until
            and not (closing or finished)
        ):
            announced, self.wake = self.head.stamp.version, self._hold_until
        elif misses > self._misses:
            # Versions come faster than readers can start on one, so let this one stand for a while.
            self._hold = (
                min(2 * self._hold, _LONGEST_HOLD) if now < self._hold_until + self._hold else _FIRST_HOLD
            )
            self._hold_until = now + self._hold
        self._misses = misses
        stamp = Stamp(self._view.run, announced)
        manifest = manifests[announced] if manifests else b""
        holdings = tuple(
            Holding(member, stamp, versions[announced], manifest) for member, versions in held.items()
        )
        self.head = Head(stamp, holdings, closing, finished, newest != complete)
        return Tally(complete, announced, floor, newest != complete)
