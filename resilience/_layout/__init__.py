"""Boxes, layouts, the checks on them, and the planner that says who reads what from whom. No I/O."""

from .boxes import Box, check_rank, disjoint, split, tiles, whole, without
from .checks import check
from .layout import Entry, Kind, Layout, Names
from .offering import offers
from .planner import PIECE_BYTES, Missing, Piece, Use
from .scales import BLOCK, FP8, SCALES, check_scales, scale_box, scale_shape
from .shard import Shard, unchecked_shard

__all__ = [
    "BLOCK",
    "FP8",
    "PIECE_BYTES",
    "SCALES",
    "Box",
    "Entry",
    "Kind",
    "Layout",
    "Missing",
    "Names",
    "Piece",
    "Shard",
    "Use",
    "check",
    "check_rank",
    "check_scales",
    "disjoint",
    "misfit",
    "offers",
    "planner",
    "scale_box",
    "scale_shape",
    "split",
    "tiles",
    "unchecked_shard",
    "whole",
    "without",
]
