"""Whom a LayoutError points at, for the flight recorder."""

from collections.abc import Mapping

from .layout import Layout


def tensor_in(message: str, wanted: Layout) -> str | None:
    """Every such error quotes the tensor."""
    return next((part for part in message.replace('"', "'").split("'") if part in wanted.entries), None)


def odd_holders(name: str, wanted: Layout, published: Mapping[str, Layout]) -> tuple[str, ...]:
    """Where the holders of a tensor disagree among themselves, those that are further from the destination."""
    want = wanted.entries[name]
    entries = {holder: layout.entries[name] for holder, layout in published.items() if name in layout.entries}
    off = {holder: (e.shape != want.shape, e.dtype != want.dtype) for holder, e in entries.items()}
    return tuple(holder for holder in off if off[holder] > min(off.values()))
