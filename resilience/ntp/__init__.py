"""Nonuniform tensor parallelism: training that goes on at a lower degree when a replica loses a rank."""

from .._collectives import CollectiveError
from .._errors import ShardLost
from ._goodput import Goodput, GoodputMeter
from ._nvml import NvmlPower
from ._pace import POWER_EXPONENT, Pace, pace
from ._place import Place
from ._step import Step
from ._trainer import Trainer
from ._units import Split, unit_map

__all__ = [
    "POWER_EXPONENT",
    "CollectiveError",
    "Goodput",
    "GoodputMeter",
    "NvmlPower",
    "Pace",
    "Place",
    "ShardLost",
    "Split",
    "Step",
    "Trainer",
    "pace",
    "unit_map",
]
