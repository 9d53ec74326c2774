"""What a layout says besides names, shapes and boxes."""

import msgspec


class Variant(msgspec.Struct, frozen=True, array_like=True):
    """What one trainer rank says that a tensor is."""

    member: str
    dtype: str
    shape: tuple[int, ...]


class Dispute(msgspec.Struct, frozen=True, omit_defaults=True):
    """The trainer ranks disagree on a tensor, so no generator may take it."""

    reason: str
    variants: tuple[Variant, ...] = ()  # if they disagree on its dtype or shape
    outvoted: tuple[str, ...] = ()  # the members whose values differ from most ranks'


class Probe(msgspec.Struct, frozen=True, array_like=True):
    """A few elements of a tensor that is not published, by their row-major indices."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    elements: tuple[tuple[int, float], ...]


class Notes(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a layout says beyond its names and boxes."""

    # In a trainer rank's layout: the tensors whose copies may differ between ranks.
    buffers: tuple[str, ...] = ()
    # With a LoRA adapter: how each layer applies it, and the base that it was trained on.
    adapter: tuple[tuple[str, str], ...] = ()
    base: tuple[Probe, ...] = ()
    # In a manifest.
    disputes: dict[str, Dispute] = {}
    only_from: dict[str, tuple[str, ...]] = {}  # for a buffer whose copies differ, the members that count


NO_NOTES = Notes()
