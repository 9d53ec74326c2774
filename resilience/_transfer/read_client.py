"""A reader's side of its link to one holder."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from msgspec.structs import replace

from transport._link import Link, Settings
from transport._runtime import Copies, in_thread

from .._layout import ShardLayout
from .._membership import Session
from .._services import JobService
from . import protocol
from .protocol import Refused
from .route import Route
from .shard_buffer import ShardBuffer
from .staging import Landing

T = TypeVar("T")


@dataclass
class _Mapping:
    memory: torch.Tensor
    landing: Landing | None = None
    copy_out: tuple[Landing, Copies] | None = None


class ReadClient:
    """Asks one holder for routes, and keeps the snapshots that it has mapped."""

    def __init__(self, link: Link, member: str) -> None:
        self.link, self.member = link, member
        self.rate: float | None = None  # of the last streamed read, in bytes a second
        self.idle = 0  # fetches since it was last used
        self._named: bytes | None = None
        self._mappings: dict[int, _Mapping] = {}
        self._borrowing = False
        link.control.on_end(self._mappings.clear)  # a dead trainer's snapshots must not live on here

    @classmethod
    async def dial(cls, session: Session, member: str, my_id: str, settings: Settings) -> "ReadClient":
        link = await session.link(member, JobService.SOURCE, settings)
        link.control.post(protocol.Hello(my_id))
        return cls(link, member)

    async def describe(self, digest: bytes) -> ShardLayout:
        self.link.control.post(protocol.Describe(digest))
        encoded = (await self.answer(protocol.Description)).layout
        layout = await in_thread(lambda: ShardLayout.decode(encoded))
        if layout.digest != digest:
            raise self.link.control.violation("its layout does not match its digest")
        return layout

    def ask(self, route: Route, read: protocol.Read) -> None:
        if self._named != route.wanted.digest:
            self._named, read = route.wanted.digest, replace(read, pieces=route.wanted.pieces)
        self._borrowing = True
        self.link.control.post(read)

    async def answer(self, expected: type[T] | tuple[type[T], ...]) -> T:
        try:
            answer = await self.link.control.receive(protocol.answers)
        except BaseException:
            self.abandon()
            raise
        if isinstance(answer, protocol.ReadRefusal):
            raise Refused(answer.failure)
        if not isinstance(answer, expected):
            raise self.link.control.violation(f"it answered with {type(answer).__name__} out of turn")
        return answer

    def release(self) -> None:
        if self._borrowing:
            self._borrowing = False
            self.link.control.post(protocol.Release())

    def abandon(self) -> None:
        """End a link on which answers may still be on their way."""
        self.release()
        self.link.interrupt()

    async def aclose(self) -> None:
        self.release()
        await self.link.aclose()

    async def map(self, route: Route, answer: protocol.Mapped) -> Landing:
        backend = self.link.backend
        for gone in self._mappings.keys() - answer.buffers:
            del self._mappings[gone]
        if (handle := answer.handle) is not None:
            self._mappings[answer.buffer] = _Mapping(await self.link.run(lambda: backend.attach(handle)))
        self.link.control.check()
        mapping = self._mappings[answer.buffer]
        if mapping.landing is None or mapping.landing.uses is not route.uses:
            mapping.copy_out = None
            mapping.landing = await in_thread(
                lambda: route.within(ShardBuffer.over(route.layout, mapping.memory))
            )
        theirs = mapping.landing
        if backend.durable_mappings:
            return theirs

        mine = (route.staged() if route.ready else await in_thread(route.staged)).landing

        def copy_out() -> None:
            if mapping.copy_out is None or mapping.copy_out[0] is not mine:
                mapping.copy_out = mine, Copies(zip(mine.views, theirs.views, strict=True))
            mapping.copy_out[1].run()

        await self.link.run(copy_out)
        self.link.control.post(protocol.Release(confirm=True))
        await self.answer(protocol.Good)
        return mine
