"""A generator rank's part in its group's rounds: it stages what the leader orders, one version at a time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio

from resilience import LayoutError, RunFinished
from resilience._agreement import Failure, Fault, Order, Phase
from resilience._membership import MemberEvent, Membership
from resilience._transfer import Fetched, Fetcher, FetchRequest, Live, Refused
from transport import BackendUnavailable
from transport._runtime import Lock, Tasks
from transport._runtime.recorder import CANCELLED, FAILED

from .._member import passed_on
from .applying import Applying
from .elastic_weights import ElasticWeights

log = logging.getLogger("rl_bridge")
_ERRORS: dict[Fault, type[Exception]] = {
    Fault.LAYOUT: LayoutError,
    Fault.BACKEND: BackendUnavailable,
    Fault.OTHER: RuntimeError,
}
_QUIET = 0.02  # seconds after an apply in which fingerprinting leaves the cores to the caller


@dataclass(eq=False)
class Round:
    """From its fetch until its staging is free again."""

    key: tuple[str, int]  # the view, and the round's number in it
    request: FetchRequest | None = None
    fetched: Fetched = field(default_factory=Fetched)
    error: Exception | None = None  # why the fetch has failed on this rank
    live: Live | None = None  # set once it is written


class Rounds:
    """Runs the fetch that the group's leader has ordered."""

    def __init__(
        self,
        membership: Membership,
        fetcher: Fetcher,
        weights: ElasticWeights,
        applying: Applying,
        on_fetched: Callable[[int, Failure | None], None],
    ) -> None:
        self.current: Round | None = None
        self._fetcher, self._weights, self._applying = fetcher, weights, applying
        self._membership, self._on_fetched = membership, on_fetched
        self._last: Round | None = None
        self._staging = Lock()
        self._tasks = Tasks(membership.fail)
        self._stopped = False

    def steer(self, view: str, order: Order) -> None:
        """End the round that the order has left, and begin the one that it names."""
        key = (view, order.round) if order.phase is not Phase.IDLE and not order.failure else None
        if self.current and self.current.key != key:
            self._tasks.cancel()
            self.current = None
        if key and self.current is None and order.phase is Phase.FETCH:
            self.current = self._last = Round(key)
            self._tasks.start(self._run, self.current, order)

    def error(self, key: tuple[str, int], failure: Failure) -> Exception:
        """What the caller gets for a round that has failed: the original, if it failed on this rank."""
        own = self._last.error if self._last and self._last.key == key else None
        if own is None and failure.fault is not Fault.FINISHED:
            return passed_on(_ERRORS[failure.fault](failure.reason))
        return own or RunFinished(failure.reason)

    async def stop(self) -> None:
        self._stopped = True
        await self._tasks.stop()
        self._last = None

    async def _run(self, round: Round, order: Order) -> None:
        if self._applying.live:
            self._applying.live.wanted.notify()  # the round before should stop waiting for a quiet moment
        async with self._staging:
            try:
                failure = await self._fetch(round, order)
                if self.current is round:
                    self._on_fetched(order.round, failure)
                await anyio.sleep_forever()
            finally:
                with anyio.CancelScope(shield=True):
                    await self._free(round)

    async def _fetch(self, round: Round, order: Order) -> Failure | None:
        recorder, view = self._membership.recorder, self._membership.view
        with recorder.operation("fetch", epoch=view.epoch if view else None) as event:
            if order.stamp:
                event.run, event.version = order.stamp.run, order.stamp.version
            try:
                await self._stage(round, order, event)
            except Exception as error:
                failure = _failure(error, round, order)
                recorder.end(event, error, CANCELLED if failure.fault is Fault.STALE else FAILED)
                return failure
        return None

    async def _stage(self, round: Round, order: Order, event: MemberEvent) -> None:
        target, applying, received = await self._weights.target(), self._applying, self._fetcher.received
        event.tensors, before = len(target.layout.entries), received.nbytes
        own, place = applying.holder_of(order.stamp), self._weights.place(target)
        reserve = not self._weights.options.staging
        round.request = FetchRequest(
            target, place, order.holdings, order.strict, own, reserve=reserve, manifest=applying.manifest
        )
        try:
            round.fetched = await self._fetcher.fetch(round.request)
        finally:
            event.bytes = received.nbytes - before

    async def _free(self, round: Round) -> None:
        """Fingerprint what was applied, while the bytes that it came from are still there, and let those go."""
        try:
            await self._membership.changed.until(lambda: not self._applying.copying)
            if (live := round.live) and round.request:
                target = round.request.target
                if live.valid and self.current is None and not self._stopped:
                    await live.wanted.wait(_QUIET)
                live.valid &= not self._stopped
                await live.record(lambda: [part.fingerprinter(target) for part in round.fetched.landings])
        finally:
            round.fetched, round.request, round.live = Fetched(), None, None
            self._fetcher.sources.release()


def _failure(error: Exception, round: Round, order: Order) -> Failure:
    """What the group is told of an error. The round keeps one that its caller should get."""
    if isinstance(error, Refused):
        log.info("a fetch has failed: %s", error)
        return error.failure
    if order.strict and isinstance(error, LayoutError):
        return Failure(Fault.STALE, str(error))  # no source was asked whether a mended version is out
    round.error = error
    if isinstance(error, LayoutError):
        return Failure(Fault.LAYOUT, str(error), error.kind)
    if isinstance(error, BackendUnavailable):
        return Failure(Fault.BACKEND, str(error), "fetch")
    return Failure(Fault.OTHER, repr(error), "fetch")
