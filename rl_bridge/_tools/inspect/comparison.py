"""Which checksums of a generator rank must equal which of the trainer's, and what follows. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from resilience._layout import Missing, Needs, ShardLayout, Use, offers, planner

from ..._member import CheckedPart, Held

Verdict = Literal["ok", "differs", "unverified"]


class RankResult(msgspec.Struct, omit_defaults=True):
    group: str
    rank: int | None
    verdict: Verdict
    versions: list[int]  # that it was compared with: several if a sync landed meanwhile
    differs: list[str]
    reason: str | None  # why not all of it was compared
    copies_differ: list[str] = []  # those of `differs` on which the trainer ranks disagree with each other


class Result(msgspec.Struct):
    verdict: Verdict
    reasons: list[str]  # why the job as a whole could not be compared
    ranks: list[RankResult]


class Pair(NamedTuple):
    live: CheckedPart
    holder: str
    published: CheckedPart


class Pairing(NamedTuple):
    pairs: list[tuple[Use, list[Pair]]]  # in the same order for every rank, so that all sides keep pace
    missing: Missing  # what these holders lack


def pairing(
    wanted: ShardLayout, needs: Needs, missing: Missing, holders: Mapping[str, ShardLayout]
) -> Pairing:
    """A fetch's plan cuts the weights into parts, and each is paired with every copy that the trainer has."""
    plan = planner.plan(wanted, missing, holders, cast=True, seed=wanted.digest.hex(), needs=needs)
    uses = [use for reads in plan.reads.values() for use in reads]
    listed, found = offers(holders, (use.piece.name for use in uses)), []
    for use in uses:
        piece, allowed = use.piece, needs.only_from.get(use.piece.name, holders)
        copies = [
            (holder, kind.dtype, shard, common)
            for holder, kind in listed[piece.name].kinds.items()
            for shard, held in enumerate(kind.boxes if holder in allowed else ())
            if (common := held.intersect(piece.box))
        ]
        pairs = []
        for entry in (wanted.distinct[needs.ties.get(name, name)] for name in use.fills + use.checks):
            for holder, dtype, theirs, common in copies:
                cast = None if entry.dtype == dtype else entry.dtype
                pairs += [
                    Pair(
                        CheckedPart(entry.name, ours, box, cast),
                        holder,
                        CheckedPart(piece.name, theirs, box, cast),
                    )
                    for ours, held in enumerate(entry.boxes)
                    if (box := held.intersect(common))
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
    layouts: tuple[bytes, bytes] | None = None  # the digests of its own, and of the manifest
    missing: Missing | None = None  # None while that is all of it
    versions: set[int] = field(default_factory=set)
    differs: set[str] = field(default_factory=set)
    copies_differ: set[str] = field(default_factory=set)
    reason: str = "it was not asked"

    @property
    def done(self) -> bool:
        return self.missing is not None and not self.missing

    def expect(self, held: Held) -> None:
        if (held.digest, held.manifest) != self.layouts:
            self.layouts, self.missing = (held.digest, held.manifest), None

    def compare(
        self,
        held: Held,
        everything: Missing,
        paired: Pairing,
        live: Mapping[CheckedPart, int],
        published: Mapping[str, Mapping[CheckedPart, int]],
    ) -> bool:
        """Take in the checksums that have come, and say whether that was progress."""
        compared = []
        for use, pairs in paired.pairs:
            sums = [(p.live, live.get(p.live), published[p.holder].get(p.published)) for p in pairs]
            if all(ours is not None and theirs is not None for _, ours, theirs in sums):
                compared.append(use)
                wrong = {part for part, ours, theirs in sums if ours != theirs}
                self.differs.update(part.name for part in wrong)
                self.copies_differ.update(p.name for p, ours, theirs in sums if ours == theirs and p in wrong)
        if len(compared) == len(paired.pairs):
            self.missing = paired.missing
        elif compared:
            self.missing = planner.remaining(self.missing or everything, compared)
        if compared:
            self.versions.add(held.stamp.version)
        return bool(compared)

    def result(self) -> RankResult:
        verdict: Verdict = "differs" if self.differs else "ok" if self.done else "unverified"
        reason = None if self.done else self.reason
        return RankResult(
            self.group,
            self.rank,
            verdict,
            sorted(self.versions),
            sorted(self.differs),
            reason,
            sorted(self.copies_differ),
        )


def conclude(ranks: list[RankResult], reasons: list[str]) -> Result:
    verdicts = {rank.verdict for rank in ranks}
    if "differs" in verdicts:
        return Result("differs", reasons, ranks)
    return Result("ok" if verdicts == {"ok"} and not reasons else "unverified", reasons, ranks)
