"""The receiving end of a channel."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import anyio
import torch

from .._link import Link, check_timeout
from .._runtime import (
    DTYPE_NAMES,
    DTYPES,
    Closed,
    Copies,
    EndOfStream,
    IoThread,
    Lock,
    ProtocolError,
    Ready,
    Signal,
    Tasks,
    TransportError,
    as_tensor,
    empty,
    in_thread,
    msgpack,
    recording,
    repeats_elements,
    within,
)
from .._runtime.recorder import DONE, Recorder
from ..backends import Attendance, Payload
from . import protocol
from .statistics import ChannelStatistics, note_loss, statistics

Tensors = dict[str, torch.Tensor]
_INLINE = 512 << 10  # waking a worker takes longer than copying this


@dataclass(frozen=True, eq=False)
class Message:
    tensors: dict[str, torch.Tensor]
    meta: Any


class Receiver:
    """Made by `Listener.accept`. Iterating yields messages until the sender closes cleanly."""

    def __init__(self, engine: IoThread, end: "Receiving") -> None:
        self._engine: IoThread | None = engine
        self._end = end

    @property
    def backend(self) -> str:
        """The name of the backend that moves the bytes."""
        return self._end.link.name

    def statistics(self) -> ChannelStatistics:
        """Also after the channel has closed."""
        end = self._end
        return statistics(end.link, end.recorder, "receive", end.pending)

    async def recv(self, into: Mapping[str, Any] | None = None, *, timeout: float | None = None) -> Message:
        """The next message. Tensors named in `into` are filled in place, and the others are made.

        If `into` does not fit the message, a ValueError is raised and the message stays next in line.
        """
        if self._engine is None:
            raise Closed("this receiver is closed")
        if into is not None and not isinstance(into, Mapping):
            raise TypeError(f"into must be a mapping from name to tensor, not {type(into).__name__}")
        check_timeout(timeout)
        end = self._end
        targets = {name: _writable(name, value) for name, value in (into or {}).items()}
        on_host = all(tensor.is_cpu for tensor in targets.values())
        request = _Request(targets, None if on_host else Ready(targets.values()))
        with end.recorder.operation("recv", peer=end.peer) as event, end.attendance:
            try:
                arrival = await self._engine.call(
                    lambda: within(timeout, lambda: end.recv(request), lambda: f"no message from {end.peer}"),
                    undo=end.put_back,
                )
            except EndOfStream as ended:
                end.recorder.end(event, ended, DONE)
                raise
        return Message(arrival.tensors, arrival.meta)

    async def aclose(self) -> None:
        if engine := self._engine:
            self._engine = None
            try:
                await engine.call(self._end.aclose, shield=True)
            finally:
                engine.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.recv()
        except EndOfStream:
            raise StopAsyncIteration from None


def _writable(name: str, value: Any) -> torch.Tensor:
    if not getattr(getattr(value, "flags", None), "writeable", True):
        raise ValueError(f"into[{name!r}] is read-only")
    tensor = as_tensor(name, value)
    if repeats_elements(tensor):
        raise ValueError(f"into[{name!r}] has elements that share memory (is it expanded?); pass a copy")
    return tensor


@dataclass
class _Request:
    into: Tensors
    ready: Ready | None
    used: bool = False

    def mismatch(self, specs: list[protocol.Spec]) -> str | None:
        found = 0
        for name, dtype, shape in specs if self.into else ():
            if (target := self.into.get(name)) is not None:
                found += 1
                if target.shape != shape or DTYPE_NAMES[target.dtype] != dtype:
                    return (
                        f"into[{name!r}] has dtype {DTYPE_NAMES[target.dtype]} and shape {tuple(target.shape)}, "
                        f"but the message has dtype {dtype} and shape {shape}"
                    )
        if found < len(self.into):
            names = [spec[0] for spec in specs]
            return f"into names {min(self.into.keys() - names)!r}, but the message has {names[:10]}"
        return None


@dataclass(eq=False)
class _Arrival:
    specs: list[protocol.Spec]
    meta: Any
    cost: int
    tensors: Tensors
    request: _Request | None  # whose memory the tensors are in


class Receiving:
    """The receiver's state, on the engine."""

    def __init__(
        self,
        link: Link,
        max_message_bytes: int,
        device: torch.device | None,
        attendance: Attendance,
        recorder: Recorder,
    ):
        self.link, self.peer, self.attendance = link, link.control.peer, attendance
        self._max_bytes, self._device = max_message_bytes, device or link.backend.device
        self.recorder = recorder
        self._window = protocol.Window()
        self._arrivals: deque[_Arrival] = deque()
        self._count = 0
        self._request: _Request | None = None
        self._filling: _Request | None = None
        self._error: TransportError | None = None
        self._turn = Lock()
        self._changed = Signal()
        self._tasks = Tasks()
        link.control.post(protocol.Terms(max_message_bytes, self._window.limit))
        self._tasks.start(self._listen)
        recording.start(recorder)

    @property
    def pending(self) -> int:
        return len(self._arrivals)

    async def recv(self, request: _Request) -> _Arrival:
        async with self._turn:
            if request.ready:  # first: after a grant, a long queue of kernels would look like a stall
                await in_thread(request.ready.wait)
            self._request = request
            try:
                self._grant()
                while not self._arrivals or self._filling is request:
                    if self._error:
                        raise type(self._error)(*self._error.args)
                    await self._changed.wait()
            except anyio.get_cancelled_exc_class():
                self._request = None
                with anyio.CancelScope(shield=True):
                    await self._let_go(request)
                raise
            finally:
                self._request = None
            arrival = self._arrivals[0]
            if request.into and arrival.request is not request:
                if request.used:  # another task's cancelled call has put a message in front of ours
                    await self._let_go(request)
                if problem := request.mismatch(arrival.specs):
                    raise ValueError(f"{problem}; nothing was written, and the message is still next")
                if arrival.cost <= _INLINE and not request.ready and self._device.type == "cpu":
                    _move(arrival, request)
                else:
                    await in_thread(lambda: _move(arrival, request))
            self._arrivals.remove(arrival)
            self._window.consume(arrival.cost)
            self._grant()
            return arrival

    async def put_back(self, arrival: _Arrival) -> None:
        self._window.consume(-arrival.cost)
        await in_thread(lambda: _detach(arrival, self._device))
        self._arrivals.appendleft(arrival)
        self._changed.notify()

    async def _let_go(self, request: _Request) -> None:
        """Stop using a cancelled call's tensors, keeping its message for the next call if it can be finished."""
        with anyio.move_on_after(protocol.GRACE):
            await self._changed.until(lambda: self._filling is not request)
        if self._filling is request:
            self.link.interrupt()
            await self._changed.until(lambda: self._filling is not request)
        if arrival := next((a for a in self._arrivals if a.request is request), None):
            await in_thread(lambda: _detach(arrival, self._device))

    def _grant(self) -> None:
        if self._window.grant(waiting=self._request is not None):
            self.link.control.post(protocol.Ack(self._count, self._window.limit))

    async def _listen(self) -> None:
        control = self.link.control
        try:
            while not isinstance(message := await control.receive(protocol.from_sender), protocol.Bye):
                if isinstance(message, protocol.Want):
                    self._window.want(message.cost)
                    self._window.grant(waiting=self._request is not None)
                else:
                    await self._take(message)
                control.post(protocol.Ack(self._count, self._window.limit))
            self._error = EndOfStream(f"{self.peer} has closed the channel")
        except TransportError as error:
            self._error = error
            note_loss(self.recorder, self.peer, error)
        self._changed.notify()

    async def _take(self, begin: protocol.Begin) -> None:
        try:
            nbytes = protocol.size(begin)
            if nbytes > self._max_bytes:
                raise ProtocolError(f"its message of {nbytes} bytes is past the limit of {self._max_bytes}")
            cost = protocol.cost(begin, nbytes)
            self._window.begin(cost)
            meta = msgpack.from_peer(protocol.metas, begin.meta)
        except ProtocolError as error:
            raise self.link.control.violation(str(error)) from None
        request = self._request
        if self._arrivals or not request or not request.into or request.mismatch(begin.specs):
            request = None
        else:
            request.used = True

        def fill() -> Tensors:
            into = request.into if request else {}
            tensors = {
                name: into[name] if name in into else empty(shape, DTYPES[dtype], self._device)
                for name, dtype, shape in begin.specs
            }
            if nbytes:
                if self._device.type != "cpu" and len(into) < len(tensors):
                    Ready(tensors.values()).wait()  # queued kernels may still use memory that was just freed
                self.link.backend.recv(Payload(list(tensors.values())))
            return tensors

        self._filling = request
        try:
            count = len(begin.specs)
            with self.recorder.operation(
                "receive", peer=self.peer, backend=self.link.name, tensors=count
            ) as event:
                self._arrivals.append(_Arrival(begin.specs, meta, cost, await self.link.run(fill), request))
                event.bytes = nbytes
            self._count += 1
        finally:
            self._filling = None
            self._changed.notify()

    async def aclose(self) -> None:
        self.link.control.post(protocol.Bye())
        await self.link.aclose()
        await self._tasks.stop()
        self._error = Closed("this receiver is closed")
        self._changed.notify()
        async with self._turn:
            self._arrivals.clear()
        await recording.stop(self.recorder)


def _move(arrival: _Arrival, request: _Request) -> None:
    Copies((target, arrival.tensors[name]) for name, target in request.into.items()).run()
    arrival.tensors |= request.into
    arrival.request = request


def _detach(arrival: _Arrival, device: torch.device) -> None:
    if arrival.request:
        own = {name: empty(t.shape, t.dtype, device) for name, t in arrival.request.into.items()}
        Ready(own.values()).wait()  # the allocator may hand out memory that queued kernels still use
        _move(arrival, _Request(own, None))
        arrival.request = None
