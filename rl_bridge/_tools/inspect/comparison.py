"""Which checksums of a generator rank must equal which of the trainer's, and what follows. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from resilience._layout import Layout, Missing, Use, planner

from ..._member import Held, Part

Verdict = Literal["ok", "differs", "unverified"]


class RankResult(msgspec.Struct):
    group: str
    rank: int | None
    verdict: Verdict
    versions: list[int]  # that it was compared with: several if a sync landed meanwhile
    differs: list[str]
    reason: str | None  # why not all of it was compared


class Result(msgspec.Struct):
    verdict: Verdict
    reasons: list[str]  # why the job as a whole could not be compared
    ranks: list[RankResult]


class Pair(NamedTuple):
    live: Part
    holder: str
    published: Part


class Pairing(NamedTuple):
    pairs: list[tuple[Use, list[Pair]]]  # in the same order for every rank, so that all sides keep pace
    missing: Missing  # what these holders lack


def pairing(wanted: Layout, missing: Missing, holders: Mapping[str, Layout]) -> Pairing:
    """By the plan of a fetch, so that of replicas on the trainer, the one that supplied a part is asked."""
    plan = planner.plan(wanted, missing, holders, cast=True, seed=wanted.digest.hex())
    found = []
    for holder, uses in plan.reads.items():
        for use in uses:
            piece, pairs = use.piece, []
            published = holders[holder].entries[piece.name].dtype
            for name in use.fills:
                entry = wanted.distinct[name]
                cast = None if entry.dtype == published else entry.dtype
                pairs += [
                    Pair(Part(name, shard, box, cast), holder, Part(piece.name, piece.shard, box, cast))
                    for shard, held in enumerate(entry.boxes)
                    if (box := held.intersect(piece.box))
                ]
            if pairs:
                found.append((use, pairs))
    found.sort(key=lambda item: (item[0].piece.name, item[0].piece.box.offset))
    return Pairing(found, plan.missing)


@dataclass(eq=False)
class Account:
    """How far one generator rank has been compared. Each part counts against the version that it then held."""

    group: str
    rank: int | None
    digest: bytes | None = None
    missing: Missing | None = None  # None while that is all of it
    versions: set[int] = field(default_factory=set)
    differs: set[str] = field(default_factory=set)
    reason: str = "it was not asked"

    @property
    def done(self) -> bool:
        return self.missing is not None and not self.missing

    def expect(self, held: Held) -> None:
        if held.digest != self.digest:
            self.digest, self.missing = held.digest, None

    def compare(
        self,
        held: Held,
        wanted: Layout,
        paired: Pairing,
        live: Mapping[Part, int],
        published: Mapping[str, Mapping[Part, int]],
    ) -> bool:
        """Take in the checksums that have come, and say whether that was progress."""
        compared = []
        for use, pairs in paired.pairs:
            sums = [(p.live.name, live.get(p.live), published[p.holder].get(p.published)) for p in pairs]
            if all(ours is not None and theirs is not None for _, ours, theirs in sums):
                compared.append(use)
                self.differs.update(name for name, ours, theirs in sums if ours != theirs)
        if len(compared) == len(paired.pairs):
            self.missing = paired.missing
        elif compared:
            self.missing = planner.remaining(self.missing or planner.everything(wanted), compared)
        if compared:
            self.versions.add(held.stamp.version)
        return bool(compared)

    def result(self) -> RankResult:
        verdict: Verdict = "differs" if self.differs else "ok" if self.done else "unverified"
        reason = None if self.done else self.reason
        return RankResult(self.group, self.rank, verdict, sorted(self.versions), sorted(self.differs), reason)


def conclude(ranks: list[RankResult], reasons: list[str]) -> Result:
    verdicts = {rank.verdict for rank in ranks}
    if "differs" in verdicts:
        return Result("differs", reasons, ranks)
    return Result("ok" if verdicts == {"ok"} and not reasons else "unverified", reasons, ranks)
