"""Which tensors the current version has, by asking those who hold it."""

import contextlib

import torch
from msgspec.structs import replace

from resilience._agreement import catalog
from resilience._layout import Entry, ShardLayout, is_scale, offers, whole, without
from resilience._membership import TRAINER, Session, new_id
from resilience._transfer import ReadClient, Refused
from transport import TransportError
from transport._link import Settings
from transport._runtime import DTYPE_NAMES, DTYPES, within

from ..._job import observing

_NO_VERSION = "no live member holds a complete version"


def published_entries(url: str, timeout: float, dtype: torch.dtype | None, partial: bool) -> list[Entry]:
    settings, why_none = Settings.checked(), _NO_VERSION

    async def ask() -> list[Entry]:
        nonlocal why_none
        while True:
            observer.check()
            try:
                return await _entries(observer, settings, dtype, partial)
            except (TransportError, Refused, _Lacking) as error:
                why_none = str(error)
            await observer.changed.wait(0.5)

    with observing(url, timeout) as (io, observer):
        return io.call_blocking(lambda: within(timeout, ask, lambda: why_none))


class _Lacking(Exception):
    """The live members do not hold enough, for now."""


async def _entries(
    session: Session, settings: Settings, dtype: torch.dtype | None, partial: bool
) -> list[Entry]:
    async def describe(member: str, digest: bytes) -> ShardLayout:
        async with contextlib.aclosing(await ReadClient.dial(session, member, new_id(), settings)) as source:
            return await source.describe(digest)

    members, versions = session.roster.members, catalog(session.roster, ()).versions
    if not versions:
        raise _Lacking(_NO_VERSION)
    holdings = versions[max(versions)]
    published = {h.digest: h.member for h in holdings if members[h.member].team == TRAINER}
    copies = {h.digest: h.member for h in holdings if members[h.member].team != TRAINER}
    manifest = await describe(holdings[0].member, holdings[0].manifest)
    trainer = {member: await describe(member, digest) for digest, member in published.items()}
    found, lacking = _held(manifest, trainer, {}, dtype)
    if lacking:
        generators = {member: await describe(member, digest) for digest, member in copies.items()}
        found, lacking = _held(manifest, trainer, generators, dtype)
    if lacking and not (partial and found):
        raise _Lacking(
            f"no live member holds all of {lacking[0]!r}{f' as {dtype}' * bool(dtype)}, and "
            f"{len(lacking)} tensors are lacking in all; --partial writes the others"
        )
    return found


def _held(
    manifest: ShardLayout,
    trainer: dict[str, ShardLayout],
    generators: dict[str, ShardLayout],
    dtype: torch.dtype | None,
) -> tuple[list[Entry], list[str]]:
    """The tensors that can be had whole, and the names of the others. Tied ones come once."""
    listed, found, lacking = offers(trainer | generators, manifest.entries), [], []
    quantised = any(kind.itemsize == 1 and kind.dtype != "bool" for kind in manifest.entries.kinds)
    for name, entry in manifest.distinct.items():
        held = [item for alias in manifest.names_of(name) for item in listed[alias].kinds.items()]
        dtypes = [entry.dtype, *dict.fromkeys(kind.dtype for _, kind in held)]
        plain = DTYPES[entry.dtype].is_floating_point and entry.itemsize > 1
        for choice in (
            [DTYPE_NAMES[dtype]] if dtype and plain and not (quantised and is_scale(name)) else dtypes
        ):
            # Only what the trainer holds may be cast.
            boxes = {box for member, k in held if member in trainer or k.dtype == choice for box in k.boxes}
            if 0 in entry.shape or not without([whole(entry.shape)], boxes):
                found.append(replace(entry, dtype=choice))
                break
        else:
            lacking.append(name)
    return found, lacking
