"""How large a holder makes its batches, and how long it waits for a slow reader."""

import functools
import math
import sys
import time
from collections.abc import Callable

import anyio

from .protocol import MOST_GRAIN

MIB = 1 << 20
BATCH_SECONDS = 0.02  # each relay adds about this much delay
STRETCH = 8  # how many times longer batches are where nobody relays them, or threads wait for the GIL
LONG_ROUTE = 64 * MIB  # a shorter one takes few calls anyway
_DELTA_BATCH = 16 * MIB  # of weights, so that the reader patches one batch while the next is scanned
_TICK = 0.05


class BatchSize:
    """A power of two that changes seldom, since what is prepared for one size serves no other."""

    def __init__(self, *, fast: bool) -> None:
        self._nbytes = 256 * MIB if fast else 4 * MIB
        self._settled = False
        self._rate = 0.0

    def choose(self, *, deltas: bool, relayed: bool, busy: bool) -> tuple[int, int]:
        """The most bytes in a route's next batch, and its grain. Both are short only where work can overlap."""
        size = max(self._nbytes, _DELTA_BATCH if deltas else 0)
        if busy:
            size = max(size, 2 * _DELTA_BATCH if deltas else 0)  # each delta takes a dozen calls
            return size * STRETCH, min(size, MOST_GRAIN)
        if deltas or relayed or not self._settled:
            return size, 0
        return max(size, 4 * MIB) * STRETCH, 0

    def timed(self, nbytes: int, seconds: float, *, whole: bool) -> None:
        """Parts of a read count only until a `whole` one has, and only once socket buffers are full."""
        self._settled |= whole
        if nbytes >= MIB if whole else nbytes >= 32 * MIB and not self._settled:
            # A decaying maximum, so that one slow read barely lowers the estimate.
            self._rate = max(nbytes / seconds, 0.8 * self._rate)
            ideal = min(max(self._rate * BATCH_SECONDS, MIB), 1024 * MIB)
            if not 0.5 <= ideal / self._nbytes <= 3:
                self._nbytes = 1 << int(math.log2(ideal))


def gil_is_busy() -> bool:
    """Whether another thread runs Python without pause, so that each return from a call waits its turn."""
    return _probe(int(time.monotonic() / _TICK))


@functools.lru_cache(maxsize=1)
def _probe(tick: int) -> bool:
    # A vote, since the system's scheduler may delay one nap, and another waiter may cut one short.
    naps: list[bool] = []
    while naps.count(True) < 2 and naps.count(False) < 3:
        started = time.monotonic()
        time.sleep(1e-4 * 2 ** len(naps))  # long enough for that thread to wake and take the GIL
        naps.append(time.monotonic() - started > sys.getswitchinterval() * 0.8)
    return naps[-1]


class ReaderClock:
    """The time that a reader has kept its holder waiting. The holder's own delays are not in it."""

    def __init__(self, able: Callable[[], bool]) -> None:
        self.seconds = 0.0
        self.waiting = False  # as opposed to preparing a batch
        self._able = able

    async def run(self, limit: float, expire: Callable[[], None]) -> None:
        while self.seconds <= limit:
            started = time.monotonic()
            await anyio.sleep(_TICK)
            # A late tick means that this process was paused, or its GIL was held.
            if (seconds := time.monotonic() - started) < 2 * _TICK and self.waiting and self._able():
                self.seconds += seconds
        expire()
