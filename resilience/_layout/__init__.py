"""Boxes, layouts, the checks on them, and the planner that says who reads what from whom. No I/O."""

from .boxes import Box, check_rank, disjoint, nearby, overlap, split, tiles, whole, without
from .checks import Missing, Needs, check, check_comparable, needs, tie_error
from .layout import Entry, Kind, Names, ShardLayout
from .manifest import Regions, Replicated, compared, merge, replicated
from .notes import Notes, Probe
from .offering import offers
from .planner import PIECE_BYTES, Piece, Use
from .scales import BLOCK, FP8, SCALES, is_quantised_float, is_scale, scale_box, scale_shape
from .shard import Shard, unchecked_shard

__all__ = [
    "BLOCK",
    "FP8",
    "PIECE_BYTES",
    "SCALES",
    "Box",
    "Entry",
    "Kind",
    "Missing",
    "Names",
    "Needs",
    "Notes",
    "Piece",
    "Probe",
    "Regions",
    "Replicated",
    "Shard",
    "ShardLayout",
    "Use",
    "check",
    "check_comparable",
    "check_rank",
    "compared",
    "disjoint",
    "is_quantised_float",
    "is_scale",
    "merge",
    "nearby",
    "needs",
    "offers",
    "overlap",
    "planner",
    "replicated",
    "scale_box",
    "scale_shape",
    "split",
    "tie_error",
    "tiles",
    "unchecked_shard",
    "whole",
    "without",
]
