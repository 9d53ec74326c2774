"""What all the trainer ranks publish between them, from which vLLM makes its load plan."""

import anyio

from resilience._layout import Layout
from resilience._membership import Head, Stamp
from resilience._transfer import ReadClients
from transport import PeerLost

from .._publisher import Publishing, Ticket
from ._messages import Published


class Catalog:
    """Runs on the engine. It reads the ranks' layouts, since a pipeline stage has only some of the names."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()
        self._tensors: list[Published] = []

    async def of(self, core: Publishing, ticket: Ticket) -> tuple[Stamp, list[Published]]:
        head = await _complete(core, ticket)
        holders = {holding.digest: holding.member for holding in head.holdings}
        if holders.keys() != self._digests:
            found: dict[str, Published] = {}
            for digest, member in holders.items():
                layout = core.layout(digest) or await _describe(core, member, digest)
                for name in layout.entries:
                    # A tied tensor has one name, as in a checkpoint: some of vLLM's loaders refuse the other.
                    if name not in found and (entry := layout.entries[name]).alias_of is None:
                        found[name] = Published(name, entry.dtype, entry.shape)
            self._digests, self._tensors = set(holders), list(found.values())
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


async def _describe(core: Publishing, member: str, digest: bytes) -> Layout:
    sources = ReadClients(core.membership, core.settings)
    try:
        return await (await sources.connect(member, member)).describe(digest)
    finally:
        with anyio.CancelScope(shield=True):
            await sources.aclose()
