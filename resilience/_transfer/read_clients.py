"""A subscriber's links to the members that it reads from."""

from transport import BackendUnavailable
from transport._link import Settings

from .._membership import Membership
from .read_client import ReadClient

_IDLE_FETCHES = 4


class ReadClients:
    """A link carries one read at a time, so a relay gets one for each holder whose bytes it passes on."""

    def __init__(self, membership: Membership, settings: Settings) -> None:
        self.open: dict[tuple[str, str], ReadClient] = {}
        self._membership, self._settings = membership, settings

    async def connect(self, member_id: str, origin: str) -> ReadClient:
        key, membership, my_id = (member_id, origin), self._membership, self._membership.me.id
        if key in self.open and self.open[key].link.control.error:
            await self.open.pop(key).aclose()
        if key not in self.open:
            try:
                self.open[key] = await ReadClient.dial(membership, member_id, my_id, self._settings)
            except BackendUnavailable:
                # This error reaches the caller, and a cut inside a backend's own set-up looks just like it.
                self.open[key] = await ReadClient.dial(membership, member_id, my_id, self._settings)
        self.open[key].idle = 0
        return self.open[key]

    async def prune(self) -> None:
        """Before each fetch: close the links to the dead, and those that have not been needed for a while."""
        members = self._membership.roster.members
        for key, source in list(self.open.items()):
            source.idle += 1
            if source.idle > _IDLE_FETCHES or key[0] not in members:
                await self.open.pop(key).aclose()

    def release(self) -> None:
        for source in self.open.values():
            source.release()

    async def aclose(self) -> None:
        while self.open:
            await self.open.popitem()[1].aclose()
