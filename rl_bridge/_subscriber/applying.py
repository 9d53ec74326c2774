"""What a generator rank's weights hold, and the one place that writes to them."""

from collections.abc import Callable
from dataclasses import replace

import anyio

from resilience._membership import Holding, Stamp
from resilience._transfer import Fetched, Fetcher, Landing, Live, Refused, Request, Target
from transport import PeerLost
from transport._runtime import in_thread


class Applying:
    def __init__(self, fetcher: Fetcher, *, lends: bool) -> None:
        self.target: Target | None = None  # the last one that was written whole
        self.stamp: Stamp | None = None  # None from the first write of an apply until its last
        self.live: Live | None = None
        self._fetcher, self._lends = fetcher, lends

    def holding(self, member: str) -> Holding | None:
        """What these weights can serve to others."""
        live = self.live
        return Holding(member, self.stamp, live.layout.digest) if self.stamp and live and live.valid else None

    def holder_of(self, stamp: Stamp | None) -> Live | None:
        return self.live if self.stamp == stamp else None

    def forget(self) -> None:
        self.stamp = self.live = None

    async def write(
        self, request: Request, fetched: Fetched, stamp: Stamp, prepare: Callable[[], None]
    ) -> Live:
        """Copy a fetched version into the weights, after `prepare`. A cancellation waits for it."""
        target, streamed = request.target, fetched.reserved

        def put(*landings: Landing) -> None:
            copies = [landing.copies(target) for landing in landings]
            if live := self.live:
                live.valid = False
            self.stamp = None
            for batch in copies:
                batch.run()

        def write() -> None:
            prepare()
            put(*fetched.landings)

        if streamed:
            await in_thread(prepare)
            with anyio.CancelScope(shield=True):
                fetched = await self._stream(replace(request, strict=False, reserve=False, writer=put))
        await in_thread(write)
        self.target, self.stamp, self.live = target, stamp, Live(target.stock)
        self.live.valid = self._lends and not streamed
        return self.live

    async def _stream(self, request: Request) -> Fetched:
        try:
            return await self._fetcher.fetch(request)
        except Refused as refusal:
            state = "are as they were" if self.stamp else "are unusable until the next sync"
            raise PeerLost(f"the version could not be read, and the weights {state}: {refusal}") from None
