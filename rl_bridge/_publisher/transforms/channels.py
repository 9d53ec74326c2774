"""The channels over which trainer ranks send each other LoRA factors and FP8 maxima."""

import contextlib
import dataclasses
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence

import torch

from resilience._membership import JobService, Membership
from transport import EndOfStream
from transport._channel import MAX_MESSAGE_BYTES, Receiving, RecvRequest, Sending, encode_meta
from transport._link import Connection, Link, Settings
from transport._runtime import CPU
from transport._runtime.recorder import Owner, Recorder


class PartChannels:
    """A rank asks on a connection of its own, with a ticket. The tensors come on a channel, under that ticket."""

    def __init__(self, membership: Membership, settings: Settings) -> None:
        self._membership = membership
        # The parts are small, and every pair of ranks may trade, so buffers for each link would only cost memory.
        self._settings = dataclasses.replace(settings, backends=("tcp",), device=CPU)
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
        link = await self._membership.link(member, JobService.PARTS, self._settings, sending=True)
        end = await Sending.open(link, self._recorder)
        try:
            yield end
        finally:
            await end.aclose(clean=True)

    async def _receive(self, control: Connection) -> None:
        link = await Link.accept(control, self._membership.server, self._settings, sending=False)
        end = await Receiving.open(link, self._recorder, MAX_MESSAGE_BYTES, CPU)
        try:
            with contextlib.suppress(EndOfStream):
                while True:
                    arrival = await end.recv(RecvRequest(None), None)
                    self._expected.get(arrival.meta, []).append(list(arrival.tensors.values()))
                    self._membership.changed.notify()
        finally:
            await end.aclose()


async def send(end: Sending, ticket: bytes, tensors: Sequence[torch.Tensor]) -> None:
    """Returns once the other rank has them."""
    await end.send_in_turn(end.prepare({str(i): t for i, t in enumerate(tensors)}, encode_meta(ticket)))
    await end.flush()
