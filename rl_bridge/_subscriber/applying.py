"""What a generator rank's weights hold, and the one place that writes to them."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

import anyio

from resilience._agreement import Offer
from resilience._layout import ShardLayout
from resilience._membership import Holding, Stamp
from resilience._transfer import Fetched, Fetcher, FetchRequest, Landing, Live, Refused, ShardBuffer, Target
from transport import PeerLost
from transport._runtime import fault_point, in_thread

from .._member import Elements, Sample, changed, mapped
from .state import COPYING, TRANSITIONS, WITH_VERSION, ApplyEvent, ApplyState

_LOOK_EVERY = 0.05  # seconds, or longer if that would take more than 1% of the time
_DISCARDED = 2 / 3  # of a sample's elements


class Applying:
    """A generator rank's weights, the version in them, and the apply that is under way."""

    def __init__(self, *, lends: bool, may_unmap: bool) -> None:
        self.state = ApplyState.EMPTY
        self.target: Target | None = None  # the last one that was written whole
        self.written: Offer | None = None  # what it was written with
        self.manifest: ShardLayout | None = None  # of that version
        self.live: Live | None = None
        self._lends, self.may_unmap = lends, may_unmap
        self._sample: tuple[ShardBuffer, Sample] | None = None
        self._sampled: Elements | None = None  # at the end of the last apply
        self._next_look = 0.0
        self._lock = threading.Lock()  # events come from the I/O thread, a worker and the caller

    @property
    def stamp(self) -> Stamp | None:
        """The version that the weights hold."""
        return self.written.stamp if self.state in WITH_VERSION and self.written else None

    @property
    def copying(self) -> bool:
        return self.state in COPYING

    def note(self, event: ApplyEvent) -> None:
        with self._lock:
            self.state = TRANSITIONS[self.state][event]
            if self.state not in WITH_VERSION and (live := self.live):
                live.valid = False

    def holding(self, member: str) -> Holding | None:
        """What these weights can serve to others."""
        stamp, live = self.stamp, self.live
        if stamp and live and live.valid and self.manifest:
            return Holding(member, stamp, live.layout.digest, self.manifest.digest)
        return None

    def holder_of(self, stamp: Stamp | None) -> Live | None:
        return self.live if self.stamp == stamp else None

    async def write(
        self,
        offer: Offer,
        fetcher: Fetcher,
        request: FetchRequest,
        fetched: Fetched,
        prepare: Callable[[], None],
    ) -> Live:
        """Copy a fetched version into the weights, after `prepare`. A cancellation waits for it."""
        target, streamed = request.target, fetched.reserved

        def put(*landings: Landing) -> None:
            copies = [landing.copies(target) for landing in landings]
            self.note(ApplyEvent.WRITE)
            for batch in copies:
                batch.run()

        def write() -> None:
            prepare()
            put(*fetched.landings)
            fault_point("apply.written")
            self.take_sample(target)

        if self.state is ApplyState.WRITTEN or self.copying:
            raise RuntimeError("another apply is under way on this subscriber; call them one at a time")
        self.note(ApplyEvent.BEGIN)
        try:
            if streamed:
                await in_thread(prepare)
                with anyio.CancelScope(shield=True):
                    fetched = await fetcher.fetch(replace(request, strict=False, reserve=False, writer=put))
            await in_thread(write)
        except BaseException as error:
            self.note(ApplyEvent.FAIL)
            if not isinstance(error, Refused):
                raise
            state = "are as they were" if self.stamp else "are unusable until the next sync"
            raise PeerLost(f"the version could not be read, and the weights {state}: {error}") from None
        self.target, self.written, self.live = target, offer, Live(target.shard_buffer)
        self.manifest, self.live.valid = fetched.manifest, self._lends and not streamed
        self.note(ApplyEvent.FINISH)
        return self.live

    def take_sample(self, target: Target) -> None:
        """Remember what the weights look like now. Runs on a worker."""
        self._sampled = self._read(target.shard_buffer) if self._readable(target) else None

    def intact(self, target: Target) -> bool:
        """Whether they still look so, or cannot be looked at. Runs on a worker."""
        return not self._readable(target) or self._changed(target) == 0

    async def look_discarded(self) -> bool:
        """For `poll`, which is called for every token, and so lets a changed buffer or two pass."""
        target, written = self.target, self.written
        if self.may_unmap:  # even while it looks
            return False
        if self.state is not ApplyState.HELD or not target or time.monotonic() < self._next_look:
            return False

        def look() -> float:
            began = time.thread_time()
            share = self._changed(target)
            self._next_look = time.monotonic() + max(_LOOK_EVERY, 100 * (time.thread_time() - began))
            return share or 0.0

        share = await in_thread(look)
        return share > _DISCARDED and self.state is ApplyState.HELD and self.written is written

    def close(self) -> None:
        """Let go of the caller's weights."""
        self.live = self.target = self._sample = None

    def _readable(self, target: Target) -> bool:
        return not self.may_unmap or mapped(target.shard_buffer.flat())

    def _changed(self, target: Target) -> float | None:
        before, now = self._sampled, self._read(target.shard_buffer)
        return None if before is None or now is None else changed(before, now)

    def _read(self, shard_buffer: ShardBuffer) -> Elements | None:
        if self._sample is None or self._sample[0] is not shard_buffer:
            self._sample = shard_buffer, Sample(list(shard_buffer.flat()))
        return self._sample[1].read()
