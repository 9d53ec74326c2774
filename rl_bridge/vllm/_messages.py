"""What the trainer and vLLM's workers tell each other. It travels as JSON, through vLLM's own routes."""

import functools
from typing import Any

import msgspec
import xxhash

from resilience._membership import Stamp

STATUS_METHOD = "rl_bridge_status"
OPTIONS = ("address", "backend", "domain", "lease", "staging", "staging_device")


class Published(msgspec.Struct, frozen=True, array_like=True):
    name: str
    dtype: str
    shape: tuple[int, ...]


class Setup(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """All that a worker needs to join. It carries no token: that comes from the worker's environment."""

    url: str
    group: str
    tensors: tuple[Published, ...]
    options: dict[str, Any]

    @functools.cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(self))


class Wanted(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    stamp: Stamp
    timeout: float


class Status(msgspec.Struct, frozen=True):
    """One worker's answer to `STATUS_METHOD`."""

    setup: str | None  # the digest of its setup; None if it needs one
    joined: bool
    updating: bool  # between start_weight_update and finish_weight_update
    staged: bool
    applied: Stamp | None
    error: str | None
    bytes_fetched: int
