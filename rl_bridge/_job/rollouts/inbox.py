"""The trainer's end of the way back."""

import os
import time
from collections.abc import Sequence

from resilience._membership.store import check_url
from transport._link import LEASE, Settings, check_timeout, parse
from transport._runtime import check_cancelled, deadline_of, share_loop

from ..._member import AsyncObject, Front, seconds, whole_number
from .collecting import Collecting, InboxOptions
from .protocol import required_label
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
        check_url(url)
        if address := address or os.environ.get("RL_BRIDGE_ADDRESS"):
            parse(address)
        options = InboxOptions(
            url,
            required_label("name", name),
            Settings.checked(backend, token, lease, "cpu"),
            whole_number("max_bytes", max_bytes, _LEAST_BYTES),
            address,
            seconds("join_timeout", join_timeout),
        )
        self._front = Front("inbox", lambda: Collecting(options))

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
                if core.claim.in_doubt:
                    await core.io.call(core.claim.confirm)
                core.claim.check()
                while taken := core.queues.take(oldest):
                    item, origin = taken
                    core.settled(origin)
                    if item.version >= oldest:
                        event.peer, event.version = origin.label, item.version
                        return item
                    core.recorder.note("refuse", peer=origin.label, version=item.version)
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"{_lacking(core, oldest)} (timeout={timeout:g} s)")
                await core.io.call(lambda: core.wait(left))

    def statistics(self) -> InboxStatistics:
        """Also after the inbox has closed."""
        return (self._front.last or self._front.core).statistics()


def _lacking(core: Collecting, oldest: int) -> str:
    groups = [name for name, traffic in core.statistics().groups.items() if traffic.outboxes]
    senders = f"groups {groups[:10]} are connected" if groups else "no outbox is connected"
    return f"{core.claim.me.label} has no item{f' of version {oldest} or later' if oldest > 0 else ''}; {senders}"
