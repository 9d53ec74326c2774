"""Checks of the arguments that several public classes take."""

import operator
from dataclasses import dataclass
from typing import Any

from resilience import LayoutError
from resilience._membership.store import check_url
from transport._link import Settings, check_seconds


@dataclass(frozen=True)
class Joining:
    """The arguments with which a publisher, a subscriber, an inbox or an outbox joins its job."""

    url: str
    settings: Settings
    timeout: float | None
    address: str | None = None
    linger: float = 0.0

    def __post_init__(self) -> None:
        check_url(self.url)
        check_seconds("linger", self.linger)
        seconds("join_timeout", self.timeout)


def whole_number(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if not least <= number < 1 << 63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, not {number}")
    return number


def seat(rank: Any, world_size: Any) -> tuple[int, int]:
    rank = whole_number("rank", rank, -(1 << 62))
    world_size = whole_number("world_size", world_size, -(1 << 62))
    if not 0 <= rank < world_size:
        raise LayoutError(f"rank={rank} does not exist with world_size={world_size}: ranks count from 0")
    return rank, world_size


def seconds(name: str, value: float | None) -> float | None:
    return None if value is None else check_seconds(name, value)


def check_label(name: str, value: object, *, required: bool = False) -> None:
    printable = isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable()
    if not printable and (required or value is not None):
        raise ValueError(f"{name} must be printable text of 1 to 200 characters, not {value!r}")
