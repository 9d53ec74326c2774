"""Which tensors the current version has, by asking those who hold it."""

import torch
from msgspec.structs import replace

from resilience._agreement import catalog
from resilience._layout import Entry, ShardLayout, is_scale, offers, whole, without
from resilience._membership import TRAINER, Session, new_id
from resilience._transfer import ReadClient, Refused
from transport import TransportError
from transport._link import Settings
from transport._runtime import DTYPE_NAMES, DTYPES, IoThread, within


class _Asking(Session):
    """A view of the job for a process that is not a member of it."""

    why_none = ""

    async def entries(self, settings: Settings, dtype: torch.dtype | None, partial: bool) -> list[Entry]:
        while True:
            self.check()
            self.why_none = "no live member holds a complete version"
            members, versions = self.roster.members, catalog(self.roster, ()).versions
            holdings = versions[max(versions)] if versions else ()
            published = {h.digest: h.member for h in holdings if members[h.member].team == TRAINER}
            copies = {h.digest: h.member for h in holdings if members[h.member].team != TRAINER}

            async def describe(holders: dict[bytes, str]) -> dict[str, ShardLayout]:
                return {m: await _describe(self, m, digest, settings) for digest, m in holders.items()}

            try:
                for manifest in (await describe({h.manifest: h.member for h in holdings[:1]})).values():
                    trainer = await describe(published)
                    found, lacking = _held(manifest, trainer, {}, dtype)
                    if lacking:
                        found, lacking = _held(manifest, trainer, await describe(copies), dtype)
                    if found and (partial or not lacking):
                        return found
                    self.why_none = (
                        f"no live member holds all of {lacking[0]!r}{f' as {dtype}' * bool(dtype)}, and "
                        f"{len(lacking)} tensors are lacking in all; --partial writes the others"
                    )
            except (TransportError, Refused) as error:
                self.why_none = str(error)
            await self.changed.wait(0.5)


async def _describe(session: Session, member: str, digest: bytes, settings: Settings) -> ShardLayout:
    source = await ReadClient.dial(session, member, new_id(), settings)
    try:
        return await source.describe(digest)
    finally:
        await source.aclose()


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


def published_entries(
    url: str, timeout: float | None, dtype: torch.dtype | None, partial: bool
) -> list[Entry]:
    settings = Settings.checked()
    session = _Asking(url, settings.token, settings.lease)

    async def ask() -> list[Entry]:
        await session.open()
        return await session.entries(settings, dtype, partial)

    with IoThread.acquire() as io:
        try:
            return io.call_blocking(lambda: within(timeout, ask, lambda: session.why_none or session.outage))
        finally:
            io.call_blocking(session.aclose, shield=True)
