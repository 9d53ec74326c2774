"""Rates as people write them, and a forecast as they read it."""

import re
from collections.abc import Iterable

from .forecast import Forecast, Side

_RATE = re.compile(r"(\d+\.?\d*|\.\d+) *([kmgt]?)(i?)(b|bits?|bytes?)(/s|ps)?", re.IGNORECASE)


def rate(text: str) -> float:
    """Bytes per second."""
    found = _RATE.fullmatch(text.strip())
    if not found or (found[3] and not found[2]) or not 1e-3 <= float(found[1]) < 1e15:
        raise ValueError(f"cannot read the rate {text!r}: write it with a unit, like 100Gbit or 12.5GB/s")
    number, prefix, binary, unit, _ = found.groups()
    scale: int = (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")
    return float(number) * scale / (1 if unit == "B" or unit.lower().startswith("byte") else 8)


def describe(made: Forecast) -> str:
    trainer, generator, link = made.trainer, made.generator, made.busiest_link
    rows = [
        ("model", f"{made.tensors:,} tensors, {_size(made.model_bytes)}"),
        ("trainer", _side(trainer)),
        ("  a rank holds", _range(rank.weight_bytes for rank in trainer.ranks)),
        ("  sends", _range(rank.sent_bytes for rank in trainer.ranks)),
        ("  extra memory", f"{_size(trainer.extra_memory_bytes)} for each snapshot"),
        ("generator", _side(generator)),
        ("  a rank holds", _range(rank.weight_bytes for rank in generator.ranks)),
        ("  receives", f"{_range(rank.received_bytes for rank in generator.ranks)} from other hosts"),
        ("  relays", f"{_range(rank.sent_bytes for rank in generator.ranks)} to other hosts"),
        ("  extra memory", f"{_size(generator.extra_memory_bytes)} for staging"),
        ("  largest plan", f"{max(rank.pieces for rank in generator.ranks):,} pieces"),
        (
            "busiest link",
            f"{link.side} host {link.host}, {link.direction}: {_size(link.nbytes)}, {_time(link.seconds)}, "
            f"{link.seconds / made.lower_bound_seconds:.2f} times the lower bound",
        ),
        ("lower bound", _time(made.lower_bound_seconds)),
        (
            "predicted",
            f"{_time(made.predicted_seconds)} for a dense sync: network {_time(made.network_seconds)}, "
            f"relay {_time(made.relay_seconds)}, local copies {_time(made.copy_seconds)}",
        ),
        *(("note", note) for note in made.notes),
    ]
    return "\n".join(f"{label:<16}{value}" for label, value in rows)


def _side(side: Side) -> str:
    ranks = len(side.ranks)
    return f"{side.layout}: {ranks:,} rank{'s' * (ranks > 1)} on {side.hosts:,} host{'s' * (side.hosts > 1)}"


def _range(values: Iterable[int]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys([_size(ordered[0]), _size(ordered[-1])]))


def _size(nbytes: float) -> str:
    power = next((power for power in range(5) if nbytes < 999.5 * 1000**power), 5)
    return f"{nbytes / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
