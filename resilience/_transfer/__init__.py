"""How boxes move between processes: holdings, the read server and client, fetching, staging and deltas."""

from .changes import DeltaPolicy, Frozen
from .fetcher import Fetched, Fetcher, Request
from .live import CHANGED, Live
from .protocol import Read, Refused
from .read_client import ReadClient
from .read_clients import ReadClients
from .relay import _WORTH
from .serving import Serving
from .shard_buffer import Describer, Narrowing, ShardBuffer, Shards, check_no_overlap
from .snapshot_refs import Lendable, Loan, Meter
from .staging import Fill, Landing, Place
from .target import Target

__all__ = [
    "CHANGED",
    "_WORTH",
    "DeltaPolicy",
    "Describer",
    "Fetched",
    "Fetcher",
    "Fill",
    "Frozen",
    "Landing",
    "Lendable",
    "Live",
    "Loan",
    "Meter",
    "Narrowing",
    "Place",
    "Read",
    "ReadClient",
    "ReadClients",
    "Refused",
    "Request",
    "Serving",
    "ShardBuffer",
    "Shards",
    "Target",
    "check_no_overlap",
]
