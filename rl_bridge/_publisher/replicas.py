"""A trainer rank's side of the comparison of replicas, and the manifests that result from it."""

import weakref

import msgspec
import torch

from resilience._layout import Piece, Regions, ShardLayout
from resilience._membership import Membership
from resilience._transfer import Live, ShardBuffer
from transport._runtime import DTYPES, fault_point, in_thread, msgpack

from .._member import Sample, checksum
from .snapshots import Snapshot, Snapshots

COMPARE, MANIFEST = "compare", "manifest"
_MANIFESTS = 8  # a version is complete as soon as it has one, so only the last two or so are in use


class Comparison(msgspec.Struct):
    """The first rank asks for checksums of these regions now, and for a sample of them with each later version."""

    id: bytes
    term: int
    version: int
    groups: list[Regions]  # one for each set of ranks with which this one shares regions


_comparisons = msgspec.msgpack.Decoder(Comparison)


class ReplicatedParts:
    """The parts of this rank's snapshots that other ranks hold too."""

    def __init__(self, membership: Membership, snapshots: Snapshots) -> None:
        self.manifests: dict[bytes, ShardLayout] = {}
        self._snapshots = snapshots
        self._asked: tuple[Comparison, bytes] | None = None  # with the digest of the layout that it is for
        self._samples: weakref.WeakKeyDictionary[ShardBuffer, list[Sample]] = weakref.WeakKeyDictionary()
        membership.topics |= {COMPARE: self.compare, MANIFEST: self.keep}

    async def sample(self, shard_buffer: ShardBuffer) -> tuple[bytes, tuple[int | None, ...]] | None:
        """The comparison's id, and a digest for each of its groups."""
        if self._asked is None or self._asked[1] != shard_buffer.layout.digest:
            return None
        comparison, samples = self._asked[0], self._samples

        def take() -> tuple[int | None, ...]:
            if shard_buffer not in samples:
                samples[shard_buffer] = [
                    Sample(_views(shard_buffer, regions)) for regions in comparison.groups
                ]
            return tuple(sample.digest() for sample in samples[shard_buffer])

        return comparison.id, await in_thread(take) if comparison.groups else ()

    async def compare(self, body: bytes) -> bytes:
        """Each group's checksums, or None if this rank no longer has the version."""
        comparison = await in_thread(lambda: msgpack.decode(_comparisons, body))
        snapshot = self._snapshots.get(comparison.term, comparison.version)
        if snapshot is None:
            return msgspec.msgpack.encode(None)
        self._asked, self._samples = (comparison, snapshot.holding.layout.digest), weakref.WeakKeyDictionary()
        sums = await in_thread(lambda: _checksums(snapshot, comparison))
        return msgspec.msgpack.encode(sums if snapshot in self._snapshots.all else None)

    async def keep(self, body: bytes) -> bytes:
        manifest = await in_thread(lambda: decoded(body))
        older = [item for item in self.manifests.items() if item[0] != manifest.digest]
        self.manifests = dict([*older[1 - _MANIFESTS :], (manifest.digest, manifest)])
        return b""


def decoded(encoded: bytes) -> ShardLayout:
    layout = ShardLayout.decode(encoded)
    _ = layout.digest  # worked out here, on a worker
    return layout


def _views(shard_buffer: ShardBuffer, regions: Regions) -> list[torch.Tensor]:
    views = []
    for box, names in regions:
        shard = next(
            n for n, held in enumerate(shard_buffer.layout.entries[names[0]].boxes) if held.contains(box)
        )
        views += [shard_buffer.view(Piece(name, shard, box, 0)) for name in names]
    return views


def _checksums(snapshot: Snapshot, comparison: Comparison) -> list[list[int]] | None:
    fault_point("replicas.checksums")
    holding, sums = snapshot.holding, []
    if isinstance(holding, Live) and not holding.readable():
        return None
    for regions in comparison.groups:
        parts = [(name, box) for box, names in regions for name in names]
        views = zip(parts, _views(holding.shard_buffer, regions), strict=True)
        sums.append(
            [checksum(view, DTYPES[holding.layout.entries[part[0]].dtype], None) for part, view in views]
        )
        if isinstance(holding, Live) and not holding.unchanged(parts):
            holding.valid = False  # what was not compared is never served
            return None
    return sums
