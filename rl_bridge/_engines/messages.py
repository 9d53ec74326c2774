"""What the trainer and an engine's workers tell each other. It travels as JSON, through the engine's own routes."""

import functools
from typing import Any

import msgspec
import xxhash

from resilience._membership import Stamp

OPTIONS = ("address", "backend", "domain", "lease", "staging", "staging_device")


class Listed(msgspec.Struct, frozen=True, array_like=True):
    """A published tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    tied: bool = False  # a second name for a tensor that is listed already


class _Command(msgspec.Struct, frozen=True, tag=True, dict=True, forbid_unknown_fields=True):
    """Goes to every worker of a server, and each answers with its `WorkerStatus`."""


class Look(_Command, frozen=True):
    """Changes nothing."""


class Join(_Command, frozen=True):
    """Plan for these tensors, and enter the job. It carries no token: that is in the worker's environment."""

    url: str
    group: str
    trainer: str  # stamps compare only within a job, so a new trainer starts afresh
    workers: tuple[str, ...]  # in the order of their ranks
    tensors: tuple[Listed, ...]
    keep: tuple[str, ...]
    options: dict[str, Any]

    @functools.cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(self))


class Fetch(_Command, frozen=True):
    """Go on fetching in the background, until this version or a later one is staged."""

    stamp: Stamp


class Hold(_Command, frozen=True):
    """Remember whether the pause is a push's, which the next push ends even if it is another trainer's."""

    held: bool


class Apply(_Command, frozen=True):
    """Write what is staged. The server is paused."""


Command = Look | Join | Fetch | Hold | Apply
LOOK = msgspec.json.encode(Look()).decode()


class WorkerStatus(msgspec.Struct, frozen=True):
    """What an engine's worker tells the trainer about itself."""

    id: str  # new for every process
    joined: str | None  # the digest of its `Join`
    member: str | None  # its id in the job
    staged: Stamp | None
    applied: Stamp | None  # None if the weights are the start-up checkpoint, discarded, or half written
    writes: int
    held: bool
    asleep: frozenset[str]  # the kinds of memory that are unmapped, such as "weights" and "kv_cache"
    error: str | None  # from any command since the last `Join`
    bytes_fetched: int
    details: dict[str, Any]  # from the engine's part in the worker to its part on the trainer
