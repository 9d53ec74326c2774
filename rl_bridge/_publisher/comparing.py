"""On the trainer's first rank: a version is complete only once its replicas are compared and it has a manifest."""

import functools
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import anyio
import msgspec
import xxhash

from resilience._agreement import Published
from resilience._layout import Replicated, ShardLayout, compared, merge, replicated
from resilience._membership import Membership, View, questions
from transport import PeerLost, TransportError
from transport._runtime import Tasks, fault_point, in_thread, together

from .._member import LAYOUT
from .replicas import COMPARE, MANIFEST, Comparison, decoded

log = logging.getLogger("rl_bridge")
_AT_ONCE = 64
_PAUSE = 0.1  # seconds before a rank that did not answer is asked again
_sums = msgspec.msgpack.Decoder(list[list[int]] | None)


@dataclass(frozen=True)
class _Plan:
    """What is compared for one set of layouts."""

    id: bytes
    digests: dict[str, bytes]
    manifest: ShardLayout
    groups: list[Replicated]
    shares: dict[str, list[int]]  # the numbers of each member's groups


class Comparer:
    """Lasts for one view. It compares in full at first, and again whenever the ranks' samples differ."""

    def __init__(
        self, membership: Membership, view: View, tasks: Tasks, on_change: Callable[[], None]
    ) -> None:
        self.manifests: dict[int, bytes] = {}  # their digests, for the versions that have been compared
        self._membership, self._view, self._tasks, self._on_change = membership, view, tasks, on_change
        self._layouts: dict[bytes, ShardLayout] = {}
        self._plan: _Plan | None = None
        self._passed = False  # whether its last comparison in full found all equal
        self._given = b""  # the manifest that every rank has
        self._busy = False
        self._failing_since, self._warned = math.inf, -1

    def observe(self, statuses: Mapping[str, Published]) -> None:
        ranks = {member: statuses.get(member, Published()) for member in self._view.members}
        common = set.intersection(*({version for version, _ in rank.snapshots} for rank in ranks.values()))
        self.manifests = {version: digest for version, digest in self.manifests.items() if version in common}
        version = max(common, default=None)
        if version is None or version in self.manifests or self._busy:
            return
        if self._samples_agree(version, ranks):
            self.manifests[version] = self._given
        else:
            digests = {member: dict(rank.snapshots)[version] for member, rank in ranks.items()}
            self._busy = True
            self._tasks.start(self._run, version, digests)

    def _samples_agree(self, version: int, ranks: Mapping[str, Published]) -> bool:
        plan, seen = self._plan, dict[int, int | None]()
        if plan is None or not self._passed:
            return False
        for member, rank in ranks.items():
            numbers = plan.shares[member]
            taken = rank.samples.get(version) if numbers else (plan.id, ())
            if dict(rank.snapshots)[version] != plan.digests[member] or not taken or taken[0] != plan.id:
                return False
            if any(seen.setdefault(n, digest) != digest for n, digest in zip(numbers, taken[1], strict=True)):
                return False
        return True

    async def _run(self, version: int, digests: dict[str, bytes]) -> None:
        began = self._failing_since = min(self._failing_since, time.monotonic())
        try:
            self.manifests[version] = await self._compare(version, digests)
            self._failing_since = math.inf
        except TransportError as error:
            if time.monotonic() - began > self._membership.lease and version != self._warned:
                self._warned = version
                log.warning("version %d is not complete until its replicas are compared: %s", version, error)
            await anyio.sleep(_PAUSE)
        self._busy = False
        self._on_change()

    async def _compare(self, version: int, digests: dict[str, bytes]) -> bytes:
        fault_point("replicas.compare", version)
        self._passed, label = False, self._membership.roster.label
        ranks = await self._describe(digests)
        if self._plan is None or self._plan.digests != digests:
            self._plan = await in_thread(lambda: _plan(merge(ranks, label), ranks))
        while True:
            plan = self._plan
            sums = await self._checksums(plan, version)
            manifest = await in_thread(lambda: _judged(plan, ranks, sums, label))  # noqa: B023
            if manifest.notes.only_from == plan.manifest.notes.only_from:
                break
            # Buffers that differ once are not compared again, or no later sample would agree.
            notes = msgspec.structs.replace(plan.manifest.notes, only_from=manifest.notes.only_from)
            self._plan = await in_thread(lambda: _plan(plan.manifest.noted(notes), ranks))  # noqa: B023
        if manifest.digest != self._given:
            self._given = b""
            await self._each(dict.fromkeys(ranks, manifest.encoded), MANIFEST)
            self._given = manifest.digest
            for dispute in list(manifest.notes.disputes.values())[:3]:
                log.warning("no generator can take this tensor of version %d: %s", version, dispute.reason)
        self._passed = manifest.notes.disputes == plan.manifest.notes.disputes and None not in sums.values()
        return manifest.digest

    async def _describe(self, digests: dict[str, bytes]) -> dict[str, ShardLayout]:
        known = {digest: self._layouts[digest] for digest in digests.values() if digest in self._layouts}
        holders = {digest: member for member, digest in digests.items() if digest not in known}
        encoded = await self._each({member: digest for digest, member in holders.items()}, LAYOUT)
        if not all(encoded.values()):
            raise PeerLost("a rank has moved on to another layout")
        self._layouts = known | await in_thread(lambda: {d: decoded(encoded[m]) for d, m in holders.items()})
        return {member: self._layouts[digest] for member, digest in digests.items()}

    async def _checksums(self, plan: _Plan, version: int) -> dict[str, list[list[int]] | None]:
        def question(numbers: list[int]) -> bytes:
            groups = [plan.groups[number].regions for number in numbers]
            return msgspec.msgpack.encode(Comparison(plan.id, self._view.term, version, groups))

        bodies = await in_thread(
            lambda: {m: question(numbers) for m, numbers in plan.shares.items() if numbers}
        )
        answers = await self._each(bodies, COMPARE)
        return await in_thread(lambda: {member: _sums.decode(body) for member, body in answers.items()})

    async def _each(self, bodies: Mapping[str, bytes], topic: str) -> dict[str, bytes]:
        """Ask several ranks at once, this one included."""
        membership, answers, slots = self._membership, dict[str, bytes](), anyio.Semaphore(_AT_ONCE)

        async def ask(id: str, body: bytes) -> None:
            async with slots:
                if id == membership.me.id:
                    answers[id] = await membership.topics[topic](body)
                else:
                    member = membership.locate(id)
                    answers[id] = await questions.ask(membership, member, member.lease, topic, body)

        await together(functools.partial(ask, *question) for question in bodies.items())
        return answers


def _plan(manifest: ShardLayout, ranks: Mapping[str, ShardLayout]) -> _Plan:
    digests, groups = {member: layout.digest for member, layout in ranks.items()}, replicated(manifest, ranks)
    shares: dict[str, list[int]] = {member: [] for member in ranks}
    for number, group in enumerate(groups):
        for member in group.owners:
            shares[member].append(number)
    id = xxhash.xxh3_128_digest(msgspec.msgpack.encode((digests, manifest.digest)))
    return _Plan(id, digests, manifest, groups, shares)


def _judged(
    plan: _Plan,
    ranks: Mapping[str, ShardLayout],
    sums: Mapping[str, list[list[int]] | None],
    label: Callable[[str], str],
) -> ShardLayout:
    by_group: list[dict[str, list[int]]] = [{} for _ in plan.groups]
    for member, numbers in plan.shares.items():
        for number, values in zip(numbers, sums.get(member) or (), strict=False):
            by_group[number][member] = values
    manifest = compared(plan.manifest, ranks, zip(plan.groups, by_group, strict=True), label)
    _ = manifest.digest, manifest.encoded  # worked out here, on a worker
    return manifest
