"""Which tensors the current version has, by asking those who hold it."""

from resilience._agreement import catalog
from resilience._layout import Entry, Layout
from resilience._membership import TRAINER, Session, new_id
from resilience._transfer import ReadClient, Refused
from transport import TransportError
from transport._link import Settings
from transport._runtime import IoThread, within


class _Asking(Session):
    async def entries(self, settings: Settings) -> list[Entry]:
        while True:
            self.check()
            self._outage = "no live member holds a complete version"
            members, versions = self.roster.members, catalog(self.roster, ()).versions
            holdings = versions[max(versions)] if versions else ()
            published = [holding for holding in holdings if members[holding.member].team == TRAINER]
            whole = published and len(published) == members[published[0].member].world_size
            holders = {h.digest: h.member for h in (published if whole else holdings)}
            try:
                layouts = [
                    await _describe(self, member, digest, settings) for digest, member in holders.items()
                ]
            except (TransportError, Refused) as error:
                self._outage = str(error)
            else:
                if layouts:
                    return _distinct(layouts)
            await self.changed.wait(0.5)


async def _describe(session: Session, member: str, digest: bytes, settings: Settings) -> Layout:
    source = await ReadClient.dial(session, member, new_id(), settings)
    try:
        return await source.describe(digest)
    finally:
        await source.aclose()


def _distinct(layouts: list[Layout]) -> list[Entry]:
    """Tied tensors come once, under their first name, as transformers saves them."""
    entries = {name: entry for layout in reversed(layouts) for name, entry in layout.entries.items()}
    aliases = {name for layout in layouts for name, entry in layout.entries.items() if entry.alias_of}
    originals = {entry.alias_of for layout in layouts for entry in layout.entries.values()}
    return [entry for name, entry in entries.items() if name in originals or name not in aliases]


def published_entries(url: str, timeout: float | None) -> list[Entry]:
    settings = Settings.checked()
    session = _Asking(url, settings.token, settings.lease)

    async def ask() -> list[Entry]:
        await session.open()
        return await session.entries(settings)

    engine = IoThread.acquire()
    try:
        return engine.call_blocking(lambda: within(timeout, ask, lambda: session.outage))
    finally:
        engine.call_blocking(session.aclose, shield=True)
        engine.release()
