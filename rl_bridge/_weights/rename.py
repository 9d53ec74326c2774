"""The `rename` option."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from resilience import LayoutError

Renamer: TypeAlias = Callable[[str], str | None]
Rename: TypeAlias = Mapping[str, str | None] | Renamer


def renamer(rename: Rename | None) -> Renamer | None:
    if rename is None:
        return None
    if isinstance(rename, Mapping):
        function = _by_prefix(rename)
    elif callable(rename):
        function = rename
    else:
        raise TypeError(f"rename must be a mapping or a function of the name, not {rename!r}")

    def checked(name: str) -> str | None:
        new = function(name)
        if new is not None and not (isinstance(new, str) and new):
            raise TypeError(f"rename gave {new!r} for {name!r}: give a name, or None to leave it out")
        return new

    return checked


def renamed(named: list[tuple[str, Any]], rename: Renamer | None) -> list[tuple[str, Any]]:
    if rename is None:
        return named
    kept: dict[str, tuple[str, Any]] = {}
    for name, value in named:
        if (new := rename(name)) in kept:
            raise LayoutError(
                f"rename= calls both {kept[new][0]!r} and {name!r} {new!r}: "
                "give one of them another name, or None to leave it out"
            )
        if new is not None:
            kept[new] = name, value
    return [(new, value) for new, (_, value) in kept.items()]


def _by_prefix(rename: Mapping[str, str | None]) -> Renamer:
    """The longest key wins. Keys match whole parts, so that `layers.1` leaves `layers.10` alone."""
    table: dict[str, str | None] = {}
    for old, new in rename.items():
        if not (isinstance(old, str) and isinstance(new, str | None)):
            raise TypeError(f"rename maps a str to a str or None, not {old!r} to {new!r}")
        if old.removesuffix(".") in table:
            raise ValueError(f"rename has {old!r} both with and without its last dot: keep one")
        table[old.removesuffix(".")] = new and new.removesuffix(".")

    def new_name(name: str) -> str | None:
        old = name
        while old and old not in table:
            old = old.rpartition(".")[0]
        if old not in table:
            return name
        new = table[old]
        return None if new is None else ".".join(filter(None, (new, name[len(old) :].removeprefix("."))))

    return new_name
