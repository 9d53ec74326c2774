"""What all the trainer ranks publish between them, which an engine's workers plan for."""

import anyio

from resilience._layout import ShardLayout
from resilience._membership import Head, Stamp
from resilience._transfer import ReadClients
from transport import PeerLost

from .._publisher import Publishing, Ticket
from .messages import Listed


class TensorCatalog:
    """Runs on the I/O thread. It reads the ranks' layouts, since a pipeline stage has only some of the names."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()
        self._tensors: tuple[Listed, ...] = ()

    async def of(self, core: Publishing, ticket: Ticket) -> tuple[Stamp, tuple[Listed, ...]]:
        head = await _complete(core, ticket)
        holders = {holding.digest: holding.member for holding in head.holdings}
        if holders.keys() != self._digests:
            found: dict[str, Listed] = {}
            for digest, member in holders.items():
                layout = core.layout(digest) or await _describe(core, member, digest)
                for name in layout.entries:
                    if name not in found:
                        entry = layout.entries[name]
                        found[name] = Listed(name, entry.dtype, entry.shape, entry.alias_of is not None)
            self._digests, self._tensors = set(holders), tuple(found.values())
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


async def _describe(core: Publishing, member: str, digest: bytes) -> ShardLayout:
    sources = ReadClients(core.membership, core.settings)
    try:
        return await (await sources.connect(member, member)).describe(digest)
    finally:
        with anyio.CancelScope(shield=True):
            await sources.aclose()
