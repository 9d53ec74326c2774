"""The versions that a group could fetch, and from whom."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from .._membership import TRAINER, Head, Holding, Roster, Stamp


@dataclass(frozen=True)
class Catalog:
    """Which versions the live members hold, as one group's leader sees it."""

    head: Head | None
    head_intact: bool  # every trainer rank that published the head is alive
    next_run: bool  # a newer run has formed, and has no version yet
    versions: dict[Stamp, tuple[Holding, ...]]  # newest first, of the newest run only


def catalog(roster: Roster, own: Iterable[Holding]) -> Catalog:
    head = roster.head
    everything = {*own, *[member.handover for member in roster.members.values() if member.handover]}
    everything.update(head.holdings if head else (), *[p.holdings for p in roster.progress.values()])
    run = max([holding.stamp.run for holding in everything], default=0)
    versions: dict[Stamp, list[Holding]] = defaultdict(list)
    for holding in sorted(everything, key=attrgetter("member"), reverse=True):
        if holding.stamp.run == run and holding.member in roster.members:
            versions[holding.stamp].append(holding)
    trainer = roster.views.get(TRAINER)
    return Catalog(
        head,
        head is not None and all(holding.member in roster.members for holding in head.holdings),
        trainer is not None and trainer.active and trainer.run > run,
        {stamp: tuple(versions[stamp]) for stamp in sorted(versions, reverse=True)},
    )
