"""The trainer's end of the way back."""

import os
import time
from collections.abc import Sequence

from transport._link import LEASE, Settings, check_timeout, parse
from transport._runtime import check_cancelled, deadline_of, share_loop

from ..._member import AsyncObject, Front, Joining, check_label, whole_number
from .collecting import Collecting
from .queues import Item
from .traffic import InboxStatistics

_LEAST_BYTES = 32 << 10  # what the smallest item counts as


class Inbox(AsyncObject[Collecting]):
    """Receives the items that the job's outboxes send to this name: whole, once, and in each outbox's order.

    Each outbox may have `max_bytes` waiting here, and then its `put` waits.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        max_bytes: int = 64 << 20,
        backend: str | Sequence[str] = "auto",
        token: str | bytes | None = None,
        lease: float = LEASE,
        address: str | None = None,
        join_timeout: float | None = None,
    ) -> None:
        if address := address or os.environ.get("RL_BRIDGE_ADDRESS"):
            parse(address)
        check_label("name", name, required=True)
        joining = Joining(url, Settings.checked(backend, token, lease, "cpu"), join_timeout, address)
        max_bytes = whole_number("max_bytes", max_bytes, _LEAST_BYTES)
        self._front = Front("inbox", lambda: Collecting(joining, name, max_bytes))

    async def get(self, min_version: int | None = None, *, timeout: float | None = None) -> Item:
        """The next item, from each outbox in turn. Older ones than `min_version` are dropped and counted.

        A call that is cancelled, or times out, takes no item.
        """
        core = self._front.core
        oldest = 0 if min_version is None else whole_number("min_version", min_version, -(1 << 62))
        check_timeout(timeout)
        deadline = deadline_of(timeout)
        with core.recorder.operation("get", peer="any outbox") as event:
            await check_cancelled()
            await share_loop(_LEAST_BYTES)
            while True:
                if core.in_doubt:
                    await self._front.io.call(core.confirm)
                core.check()
                while taken := core.queues.take(oldest):
                    item, origin = taken
                    core.settled(origin)
                    if item.version >= oldest:
                        event.peer, event.version = origin.label, item.version
                        return item
                    core.recorder.note("refuse", peer=origin.label, version=item.version)
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"{_lacking(core, oldest)} (timeout={timeout:g} s)")
                await self._front.io.call(lambda: core.wait(left))

    def statistics(self) -> InboxStatistics:
        """Also after the inbox has closed."""
        return (self._front.last or self._front.core).statistics()


def _lacking(core: Collecting, oldest: int) -> str:
    groups = [name for name, traffic in core.statistics().groups.items() if traffic.outboxes]
    senders = f"groups {groups[:10]} are connected" if groups else "no outbox is connected"
    return f"{core.me.label} has no item{f' of version {oldest} or later' if oldest > 0 else ''}; {senders}"
