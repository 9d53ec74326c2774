"""A generator's end of the way back."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from transport._channel import Bundle, Form, encode_meta
from transport._link import LEASE, Settings, check_timeout
from transport._runtime import check_cancelled, deadline_of, share_loop, within

from ..._member import AsyncObject, Front, Joining, check_label, whole_number
from .delivering import Delivering, KeptItem
from .traffic import OutboxStatistics


class Outbox(AsyncObject[Delivering]):
    """Sends items to the job's inbox of this name. Leaving the block cleanly flushes, for up to `linger` seconds.

    It finds the inbox by itself, also after a cut or a restart, and sends again whatever had not been taken.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        group: str,
        backend: str | Sequence[str] = "auto",
        token: str | bytes | None = None,
        lease: float = LEASE,
        linger: float = 30.0,
        join_timeout: float | None = None,
    ) -> None:
        check_label("name", name, required=True)
        check_label("group", group, required=True)
        joining = Joining(url, Settings.checked(backend, token, lease, "cpu"), join_timeout, linger=linger)
        self._front = Front("outbox", lambda: Delivering(joining, name, group))

    async def put(
        self,
        tensors: Mapping[str, Any],
        *,
        version: int | None,
        meta: Any = None,
        timeout: float | None = None,
    ) -> None:
        """Send a copy of the tensors, and `meta` as MessagePack. `version` is that of the weights that made them.

        It waits for the inbox to appear, and while the inbox is full. If it times out, nothing has been sent.
        """
        core = self._front.core
        if version is None:
            raise ValueError("version is None: a subscriber has a version only once it has synced")
        version = whole_number("version", version)
        check_timeout(timeout)
        if not isinstance(tensors, Mapping):
            raise TypeError(f"put takes a mapping from name to tensor, not {type(tensors).__name__}")
        bundle, deadline = Bundle(tensors), deadline_of(timeout)
        form, envelope = Form.of(bundle), msgspec.msgpack.encode((version, msgspec.Raw(encode_meta(meta))))
        form.check_frame(envelope)
        cost, item = form.cost(envelope), None
        with core.recorder.operation("put", peer=core.peer, version=version, tensors=len(tensors)) as event:
            await check_cancelled()
            while True:
                if 0 < core.max_bytes < cost:
                    raise ValueError(
                        f"this item takes {cost} bytes with its names and metadata, and {core.peer} holds at most "
                        f"{core.max_bytes} for each outbox; split the item, or raise max_bytes= there"
                    )
                if core.max_bytes:
                    item = item or KeptItem(bundle.host_copy(), envelope, form.nbytes, cost)
                    if core.add(item):
                        break
                await self._front.io.call(lambda: core.room(cost, deadline, timeout))
            event.bytes = form.nbytes
        await share_loop(cost)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Return when every item so far is in the inbox's process, where this one's death cannot lose it."""
        core = self._front.core
        check_timeout(timeout)
        with core.recorder.operation("flush", peer=core.peer):
            await self._front.io.call(lambda: within(timeout, core.flush, core.lacking))

    def statistics(self) -> OutboxStatistics:
        """Also after the outbox has closed."""
        return (self._front.last or self._front.core).statistics()
