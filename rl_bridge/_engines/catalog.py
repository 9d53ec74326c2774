"""What all the trainer ranks publish between them, which an engine's workers plan for."""

from resilience._membership import Head, Stamp
from transport import PeerLost

from .._publisher import Publishing, Ticket
from .messages import Listed


class TensorCatalog:
    """Runs on the I/O thread. It reads the manifest, since a pipeline stage has only some of the names."""

    def __init__(self) -> None:
        self._digest = b""
        self._tensors: tuple[Listed, ...] = ()

    async def of(self, core: Publishing, ticket: Ticket) -> tuple[Stamp, tuple[Listed, ...]]:
        head = await _complete(core, ticket)
        if (digest := head.holdings[0].manifest) != self._digest:
            if (manifest := core.layout(digest)) is None:
                raise PeerLost(
                    f"this rank has had no part in version {head.stamp.version}; push on one that has"
                )
            entries = manifest.entries.values()
            self._tensors = tuple(Listed(e.name, e.dtype, e.shape, e.alias_of is not None) for e in entries)
            self._digest = digest
        return Stamp(head.stamp.run, ticket.delivery.version), self._tensors


async def _complete(core: Publishing, ticket: Ticket) -> Head:
    while True:
        core.membership.check()
        if core.tracking.hopeless(ticket):
            raise PeerLost(
                f"version {ticket.delivery.version} can no longer be delivered: {core.tracking.why_broken()}"
            )
        head, stamp = core.membership.roster.head, ticket.stamp
        if head and stamp and head.stamp.run == stamp.run and head.stamp >= stamp:
            return head
        await core.changed.wait()
