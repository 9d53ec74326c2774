"""A channel's receiving end.

`recv` reads the lane on the caller's thread. The I/O thread takes the same steps when the sender asks for them
and the caller is away, and it runs the transfers that come on the backend.
"""

import copy
import time
from collections import deque
from typing import Any

import anyio
import anyio.lowlevel
import torch

from .._link import Link
from .._runtime import (
    Closed,
    EndOfStream,
    PeerLost,
    ProtocolError,
    Ready,
    TransportError,
    check_cancelled,
    deadline_of,
    in_thread,
    msgpack,
    share_loop,
)
from .._runtime.recorder import DONE, BaseRecorder, Event
from ..backends import Payload
from . import lane, protocol
from .arrivals import Arrival, RecvRequest, Tensors
from .end import ChannelStatistics, End
from .wakeups import Turn

_SMALL_COPY = 512 << 10  # waking a worker takes longer than copying this
# A caller that has just been here will be back, and can then take a message without a second copy. So the
# I/O thread leaves the lane to it for a moment, and for a little longer if it keeps coming.
_MOMENT, _LONGEST_DELAY = 0.005, 0.05


class Receiving(End):
    """Reads messages into memory, within the credit that it grants, and hands them to `recv` in order."""

    def __init__(self, link: Link, recorder: BaseRecorder[Any], max_bytes: int, device: torch.device) -> None:
        super().__init__(link, recorder)
        self._max_bytes, self._device = max_bytes, device
        self._inline_bytes = lane.inline_bytes(link) if device.type == "cpu" else 0
        self._lane = lane.LaneReader(self._pipe)
        self._window = protocol.Window()
        self._arrivals: deque[Arrival] = deque()
        self._incoming: Arrival | None = None
        self._request: RecvRequest | None = None
        self._settled = self._last_cost = 0
        self._attended = self._asked = 0.0  # when the caller was last here, and when the sender last asked
        # The control connection's last word, which becomes `error` once the lane has been emptied.
        self._ending: TransportError | None = None
        self._turn = Turn()
        link.control.post(protocol.Terms(max_bytes, self._inline_bytes, self._window.limit))
        self._tasks.start(self._listen)
        self._tasks.start(self._work)

    @classmethod
    async def open(
        cls, link: Link, recorder: BaseRecorder[Any], max_bytes: int, device: torch.device | None
    ) -> "Receiving":
        """Takes over the link, also if this fails."""
        try:
            return cls(link, recorder, max_bytes, device or link.backend.device)
        except BaseException:
            await link.aclose()
            raise

    def statistics(self) -> ChannelStatistics:
        return self._statistics("receive", len(self._arrivals))

    async def recv(self, request: RecvRequest, timeout: float | None) -> Arrival:
        self.io.check_process()
        await check_cancelled()
        deadline = deadline_of(timeout)
        if (turn := self._turn.request()) and not await self._turn.wait(turn, deadline):
            raise self._late(timeout)
        try:
            await share_loop(self._last_cost)
            if request.ready:  # first: after a grant, a long queue of kernels would look like a stall
                self.io.soon(self._start_when_ready, request, request.ready)
            if (arrival := await self._next(request, deadline)) is None:
                raise self._late(timeout)
            if request.into and arrival.request is not request:
                arrival.tensors = await self._copy(arrival, request)
            with self._lock:
                if self._arrivals:  # or it has been closed meanwhile
                    self._arrivals.popleft()
                self._window.consume(arrival.cost)
                self._last_cost, self._request, self._attended = arrival.cost, None, time.monotonic()
                self._grant()
            if request.event:
                self.recorder.end(request.event)
            return arrival
        except BaseException as error:
            with self._lock:
                self._request = None
                self._grant()  # it may have read what the sender waits to hear of
            self.recorder.end(self._record(request), error, DONE if isinstance(error, EndOfStream) else None)
            if request.used and not self._closed:
                await self.io.call(lambda: self._let_go(request), shield=True)
            raise
        finally:
            self._turn.release()

    def _record(self, request: RecvRequest) -> Event:
        """Only a call that waits or fails has an event: the message's own tells of the others."""
        request.event = request.event or self.recorder.begin("recv", peer=self.peer)
        return request.event

    def _late(self, timeout: float | None) -> TimeoutError:
        return TimeoutError(f"no message from {self.peer} (timeout={timeout:g} s)")

    async def _next(self, request: RecvRequest, deadline: float) -> Arrival | None:
        while True:
            with self._lock:
                self._request = request
                moved = not (self._arrivals or request.ready) and self._step()
                if self._arrivals and not request.ready:
                    return self._arrivals[0]
                if self.error and not self._arrivals:
                    raise copy.copy(self.error)
                self._attended = now = time.monotonic()
                if moved:
                    continue
                if now >= deadline:
                    return None
                self._grant()
                self._record(request)
                fd = self._bell.listen(to_pipe=self._on_lane and not request.ready)
            with self.link.settings.attendance:
                await self._bell.wait(fd, deadline)

    async def _copy(self, arrival: Arrival, request: RecvRequest) -> Tensors:
        if problem := request.mismatch(arrival.form):
            raise ValueError(f"{problem}; nothing was written, and the message is still next")
        if arrival.cost <= _SMALL_COPY and request.on_host and self._device.type == "cpu":
            return arrival.copy_to(request.into, request.dense)
        return await self.io.call(lambda: in_thread(lambda: arrival.copy_to(request.into, request.dense)))

    def settle(self, count: int) -> None:
        """On the I/O thread: tell the sender how many of its messages need no longer be kept."""
        self._settled = count
        self._acknowledge()

    # Steps that either thread takes, under the lock.

    @property
    def _on_lane(self) -> bool:
        """Whether the lane is what the next step waits for."""
        return not self._broken and (self._incoming is None or self._incoming.inline)

    def _step(self) -> bool:
        """Read some of the next message. False if there is nothing to read now."""
        if not self._on_lane:
            return False
        try:
            if (arrival := self._incoming) is None:
                if (body := self._lane.frame()) is None:
                    return False
                arrival = self._begin(msgpack.from_peer(protocol.begins, body))
            if not arrival.inline:
                self.io.soon(self._changed.notify)
                return True
            if arrival.missing and not self._lane.fill(arrival.missing):
                return False
            if not arrival.missing:
                if self._pipe.fallible and arrival.views:
                    lane.verify(arrival.views, arrival.checksum)
                self.recorder.tally("receive", arrival.started, arrival.form.nbytes, self.peer)
                self._arrive(arrival)
            return True
        except BaseException as error:
            self._broken = True
            self.io.soon(self._give_up, self._lane_error(error))
            if not isinstance(error, Exception):
                raise
            return False

    def _begin(self, begin: protocol.Begin) -> Arrival:
        form = self._forms.learn(begin)
        if form.nbytes > self._max_bytes:
            raise ProtocolError(f"its message of {form.nbytes} bytes is past the limit of {self._max_bytes}")
        if begin.inline and not lane.fits(form, self._inline_bytes):
            raise ProtocolError(f"it sent {form.nbytes} bytes on a lane for messages of {self._inline_bytes}")
        arrival = Arrival(begin, form)
        self._window.begin(arrival.cost)
        arrival.meta, request = msgpack.from_peer(protocol.metas, begin.meta), self._request
        if request and request.takes(form, inline=begin.inline) and not self._arrivals:
            arrival.request, request.used = request, True
        self._incoming = arrival
        if arrival.inline:
            arrival.allocate(self._device)
            arrival.expect_on_lane()
        return arrival

    def _arrive(self, arrival: Arrival) -> None:
        self._arrivals.append(arrival)
        self._incoming = None
        self._window.arrived += 1

    def _grant(self) -> None:
        if self._window.grant(waiting=self._request is not None and not self._request.ready):
            self.io.soon(self._acknowledge)

    # The rest runs on the I/O thread.

    def _acknowledge(self) -> None:
        self.link.control.post(protocol.Ack(self._window.arrived, self._window.limit, self._settled))

    def _start_when_ready(self, request: RecvRequest, ready: Ready) -> None:
        async def wait() -> None:
            try:
                await in_thread(ready.wait)
            finally:
                with self._lock:
                    request.ready = None
                    self._grant()
                    self._bell.ring()

        self._tasks.start(wait)

    def _give_up(self, error: TransportError) -> None:
        if not isinstance(error, PeerLost):
            self._ending = error
            self.link.control.fail(error)
        elif not self._ending:
            self._fail_after(self.link.control.lease, error)  # the lane's end may have overtaken a `Bye`
        self._changed.notify()

    async def _let_go(self, request: RecvRequest) -> None:
        """Stop using a cancelled call's tensors, keeping its message for the next call if it can be finished."""

        def free() -> bool:
            return self._incoming is None or self._incoming.request is not request

        with self._lock:
            if (incoming := self._incoming) and incoming.inline and not free():
                incoming.detach(self._device)
        with anyio.move_on_after(protocol.GRACE):
            await self._changed.until(free)
        if not free():
            self.link.interrupt()
            await self._changed.until(free)
        if self._arrivals and (arrival := self._arrivals[0]).request is request:
            await in_thread(lambda: arrival.detach(self._device))

    async def _listen(self) -> None:
        try:
            while isinstance(want := await self.link.control.receive(protocol.from_sender), protocol.Want):
                with self._lock:
                    self._window.wanted, self._asked = want, time.monotonic()
                    self._grant()
                self._changed.notify()
            self._ending = self._ending or EndOfStream(f"{self.peer} has closed the channel")
        except TransportError as error:
            self._ending = self._ending or error
        self._changed.notify()

    async def _work(self) -> None:
        patience, seen, since = 2 * self.link.control.lease, -1, 0.0
        while True:
            incoming, now = self._incoming, time.monotonic()
            if incoming and not incoming.inline and not self._broken:
                await self._transfer(incoming)
                seen = -1
            elif self._ending:
                if not self._work_a_step():
                    return self._end(self._ending)
            elif self._broken or self._window.arrived >= self._window.wanted.count:
                seen = -1
                await self._changed.wait()
            elif (delay := min(self._attended + _MOMENT, self._asked + _LONGEST_DELAY) - now) > 0:
                await self._changed.wait(delay)
            elif self._work_a_step() or seen != self._lane.moved:
                seen, since = self._lane.moved, now
                await anyio.lowlevel.checkpoint()
            elif now - since > patience:
                self._ending = PeerLost(f"lost {self.peer}: a data stream moved nothing for twice the lease")
                self.link.control.fail(self._ending)
            else:
                await self._wait_for_pipe(_MOMENT)

    def _work_a_step(self) -> bool:
        with self._lock:
            seen = self._lane.moved
            moved = self._step()
            if moved or self._broken or seen != self._lane.moved:
                self._pass_on()
            return moved

    async def _transfer(self, arrival: Arrival) -> None:
        def fill() -> None:
            arrival.allocate(self._device)
            if arrival.form.nbytes:
                self.link.backend.recv(Payload(list(arrival.tensors.values())))

        try:
            with self.recorder.operation("receive", peer=self.peer, backend=self.link.name) as event:
                event.tensors = len(arrival.form.names)
                await self.link.run(fill)
                event.bytes = arrival.form.nbytes
        except TransportError as error:
            self._broken, self._ending = True, error
            return
        with self._lock:
            self._arrive(arrival)
            self._pass_on()
        self._changed.notify()

    def _pass_on(self) -> None:
        if not self._incoming and self._arrivals and self._arrivals[-1].request:  # its caller will be back
            self._attended = time.monotonic()
        self._grant()
        self._bell.ring()

    def _end(self, error: TransportError) -> None:
        if not (self.error or isinstance(error, EndOfStream)):
            self._note_loss(error)
        with self._lock:
            self.error, self._broken, self._incoming = error, True, None
            self._bell.ring()
        self._changed.notify()

    async def aclose(self, *, clean: bool = True) -> None:
        """Runs to its end, even if the caller is cancelled."""
        self._acknowledge()
        if clean:
            self.link.control.post(protocol.Bye())
        self._ending = closed = Closed("this receiver is closed")
        with self._lock:
            self._broken = True
        with anyio.CancelScope(shield=True):
            await self.link.control.aclose()
        await self._tasks.stop()
        self._end(closed)
        with self._lock:
            self._closed = True
            self._arrivals.clear()
            self._bell.close()
        await self.link.aclose()
