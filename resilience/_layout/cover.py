"""The geometry of a plan: which holders have each part of the boxes that are needed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from .boxes import Box, nearby, overlap, without
from .layout import Kind

Owners = dict[str, int]  # holder -> the number of its box that has the cell


def cover(needed: Iterable[Box], kinds: Mapping[str, Kind]) -> list[tuple[Box, Owners]]:
    """Disjoint cells for what is held of the disjoint `needed`, each with every holder that has all of it."""
    replicas: dict[Box, Owners] = defaultdict(dict)
    for holder, kind in kinds.items():
        for shard, box in enumerate(kind.boxes):
            replicas[box][holder] = shard
    boxes, cells = list(replicas), []
    near = nearby(boxes)
    for want in needed:
        held = [(common, replicas[boxes[n]]) for n in near(want) if (common := boxes[n].intersect(want))]
        cells += _cells(held) if overlap([common for common, _ in held]) else held
    return cells


def _cells(held: list[tuple[Box, Owners]]) -> list[tuple[Box, Owners]]:
    """Disjoint boxes, each with every holder that has all of it."""
    cells: list[tuple[Box, Owners]] = []
    for box, owners in held:
        refined, fresh = [], [box]
        for cell, others in cells:
            if common := cell.intersect(box):
                refined += [(common, others | owners), *((rest, others) for rest in cell.subtract(common))]
                fresh = without(fresh, [common])
            else:
                refined.append((cell, others))
        cells = refined + [(rest, owners) for rest in fresh]
    return cells
