"""How the global batch is dealt to replicas of different speeds."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from .._layout import split
from ._pace import Pace, pace
from ._units import FusedSplit

_FINE = 1 << 20  # a batch so large that its rounding does not matter


class Dealt(NamedTuple):
    """Each replica's part of the global batch, and its pace."""

    samples: list[range]  # for each replica that takes part
    paces: list[Pace]
    share: float  # of the samples a second that whole replicas would do, by `pace`'s model


def deal(
    batch: int,
    degrees: Sequence[int],
    present: dict[int, int],
    cuts: Iterable[FusedSplit | None],
    power_cap: float,
    *,
    shrink: bool,
) -> Dealt:
    """`degrees` are the replicas' full ones, and `present` has the degree of each that takes part."""
    work: Counter[int] = Counter()
    for part in (part for cut in cuts if cut for part in cut.splits):
        work[part.units] += part.size

    def paced(degree: int, samples: int) -> Pace:
        weights = list(work.values()) or None
        return pace(max(degrees), degree, samples, units=list(work), work=weights, power_cap=power_cap)

    def dealt(degrees: dict[int, int]) -> tuple[list[Pace], float]:
        if shrink:
            paces = [paced(degree, len(usual[replica])) for replica, degree in degrees.items()]
            return paces, sum(p.batch for p in paces) / max(p.step_time for p in paces)
        paces = [paced(degree, _FINE) for degree in degrees.values()]
        counts = _by_speed(batch, [p.batch for p in paces])
        times = [count * _FINE / p.batch / len(usual[0]) for count, p in zip(counts, paces, strict=True)]
        paces = [
            replace(p, batch=n, step_time=max(1.0, t)) for p, n, t in zip(paces, counts, times, strict=True)
        ]
        return paces, batch / max(times)

    usual = split(batch, len(degrees))
    (paces, rate), (_, full_rate) = dealt(present), dealt(dict(enumerate(degrees)))
    edges = [0, *itertools.accumulate(p.batch for p in paces)]
    return Dealt([range(*pair) for pair in itertools.pairwise(edges)], paces, min(1.0, rate / full_rate))


def _by_speed(batch: int, speeds: Sequence[int]) -> list[int]:
    """At least one each, so that the slowest ends soonest."""
    counts = [max(1, (batch - len(speeds)) * speed // sum(speeds)) for speed in speeds]
    queue = [
        ((count + 1) / speed, index) for index, (count, speed) in enumerate(zip(counts, speeds, strict=True))
    ]
    heapq.heapify(queue)
    for _ in range(batch - sum(counts)):
        index = queue[0][1]
        counts[index] += 1
        heapq.heapreplace(queue, ((counts[index] + 1) / speeds[index], index))
    return counts
