"""How boxes move between processes.

A `Fetcher` plans routes against the holders of a version, and `Serving` answers for a holder. Each route is
compiled once (`wanted`, `route`), and then moves as batches of flat bytes, dense or as deltas (`changes`).
"""

from .changes import Frozen
from .delta_policy import DeltaPolicy
from .fetcher import Fetched, Fetcher, FetchRequest
from .glance import Recall, glance
from .live import CHANGED, InPlace, Live
from .placement import MemoryPlace, free_memory
from .protocol import Read, Refused
from .read_client import ReadClient
from .relay import LEAST_RELAYED
from .serving import Serving
from .shard_buffer import Describer, Narrowing, ShardBuffer, Shards, check_no_overlap
from .snapshot_refs import Lendable, Loan, Meter
from .staging import Landing
from .target import Target

__all__ = [
    "CHANGED",
    "LEAST_RELAYED",
    "DeltaPolicy",
    "Describer",
    "FetchRequest",
    "Fetched",
    "Fetcher",
    "Frozen",
    "InPlace",
    "Landing",
    "Lendable",
    "Live",
    "Loan",
    "MemoryPlace",
    "Meter",
    "Narrowing",
    "Read",
    "ReadClient",
    "Recall",
    "Refused",
    "Serving",
    "ShardBuffer",
    "Shards",
    "Target",
    "check_no_overlap",
    "free_memory",
    "glance",
]
