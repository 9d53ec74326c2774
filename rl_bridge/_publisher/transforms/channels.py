"""The channels over which trainer ranks send each other LoRA factors and FP8 maxima."""

import contextlib
import dataclasses
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence

import anyio
import torch

from resilience._membership import JobService, Membership
from transport import EndOfStream
from transport._channel import MAX_MESSAGE_BYTES, Awaiting, Receiving, RecvRequest, Sending, encode_meta
from transport._link import Connection, Link, Settings
from transport._runtime import CPU
from transport._runtime.recorder import Owner, Recorder


class PartChannels:
    """A rank asks on a connection of its own, with a ticket. The tensors come on a channel, under that ticket."""

    def __init__(self, membership: Membership, settings: Settings) -> None:
        self._membership = membership
        # The parts are on the host, and must move while their holder is not in a call.
        self._settings = dataclasses.replace(settings, backends=None, device=CPU)
        self._recorder = Recorder(Owner("", ""), b"")  # the member's own is for its syncs
        self._expected: dict[bytes, list[list[torch.Tensor]]] = {}
        membership.server.handlers[JobService.PARTS] = self._receive

    @contextlib.contextmanager
    def ticket(self) -> Iterator[tuple[bytes, list[list[torch.Tensor]]]]:
        """A new ticket, and the list in which its message will appear. One that comes too late is dropped."""
        self._expected[ticket := secrets.token_bytes(8)] = []
        try:
            yield ticket, self._expected[ticket]
        finally:
            del self._expected[ticket]

    @contextlib.asynccontextmanager
    async def to(self, member: str) -> AsyncIterator[Sending]:
        peer = self._membership.locate(member)
        link = await self._membership.link(peer, JobService.PARTS, self._settings, sending=True)
        end = None
        try:
            yield (end := await Sending.open(link, peer.address, self._settings, self._recorder))
        finally:
            with anyio.CancelScope(shield=True):
                await (end.aclose(clean=True) if end else link.aclose())

    async def _receive(self, control: Connection) -> None:
        server, settings = self._membership.server, self._settings
        link = await Link.accept(control, server, settings, sending=False)
        end = await Receiving.open(link, server, settings, MAX_MESSAGE_BYTES, CPU, self._recorder)
        try:
            with contextlib.suppress(EndOfStream):
                while True:
                    arrival = await end.recv(RecvRequest(None), None, Awaiting())
                    self._expected.get(arrival.meta, []).append(list(arrival.tensors.values()))
                    self._membership.changed.notify()
        finally:
            with anyio.CancelScope(shield=True):
                await end.aclose()


async def send(end: Sending, ticket: bytes, tensors: Sequence[torch.Tensor]) -> None:
    """Returns once the other rank has them."""
    await end.send_in_turn(end.prepare({str(i): t for i, t in enumerate(tensors)}, encode_meta(ticket)))
    await end.flush()
